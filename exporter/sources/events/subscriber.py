"""Following one ZeroMQ publisher of KV events: order, gaps, restarts, and catching up through its replay socket."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from ....collectors.events.replica import Replica
from ....collectors.events.run import PublisherRun
from ....collectors.events.wire import END_OF_REPLAY, MalformedError, Message, decode_message
from ....common.log_throttle import LogThrottle
from .endpoints import Endpoints
from .inbox import Inbox, open_socket
from .turns import HANDOVER, Turns

REPLAY_TIMEOUT = 2.0
# Other subscribers' newer batches wait this long for a replay to begin. vLLM looks for requests every 0.1 s.
REPLAY_START = 0.2
QUIET = 5.0
MAX_RETRY_WAIT = 300.0
# After a sign of a backlog, this many further batches are expected at once. The limit keeps a fast publisher whose
# clock is behind from holding up the others for ever.
BACKLOG_PATIENCE = 16

log = logging.getLogger("kvgauge.events")
_monitors = itertools.count()


class Subscriber:
    """Receives one publisher's batches, and applies them in order to the replica that ``replica_of`` gives a rank.

    The constructor raises ``ValueError`` if the endpoint cannot be used. Its owner calls ``close`` after ``run``.
    """

    def __init__(self, endpoints: Endpoints, replica_of: Callable[[int | None], Replica], turns: Turns) -> None:
        self.endpoints = endpoints
        self._turns = turns
        self._endpoint, self._replay_endpoint = endpoints.live, endpoints.replay
        self._open()
        self._replica_of = replica_of
        self._replica = replica_of(None)
        self._throttle = LogThrottle(log)
        self._heard: set[Replica] = set()
        self._peers = 0
        self._peer_joined = False
        self._retry_at: float | None = None
        self._retry_wait = QUIET
        self._received_at = 0.0
        self._patience = 0
        self.batches = 0
        self.malformed = 0

    @property
    def connected(self) -> bool:
        return self._peers > 0

    def _open(self) -> None:
        bind = self.endpoints.bind
        try:
            with contextlib.ExitStack() as opened:
                self._live = opened.enter_context(open_socket(zmq.SUB, self._endpoint))
                self._live.subscribe(b"")
                self._live.reconnect_ivl_max = round(1000 * self.endpoints.slowest_reconnect)
                # Whatever listens on a port accepts a connection, but only a publisher completes the handshake.
                joins = zmq.EVENT_ACCEPTED if bind else zmq.EVENT_HANDSHAKE_SUCCEEDED
                # The default address has the descriptor's number, which a socket that is still closing may have had.
                address = f"inproc://monitor-{next(_monitors)}"
                self._monitor = self._live.get_monitor_socket(joins | zmq.EVENT_DISCONNECTED, address)
                opened.callback(self.close)
                (self._live.bind if bind else self._live.connect)(self._endpoint)
                opened.pop_all()
        except zmq.ZMQError as error:
            action, cause = "bind" if bind else "connect to", zmq.strerror(error.errno or 0)
            raise ValueError(f"cannot {action} {self._endpoint} for KV events: {cause}") from None

    def close(self) -> None:
        if not self._live.closed:
            self._live.disable_monitor()
            self._monitor.close(linger=0)
            self._live.close()

    async def run(self) -> None:
        while True:
            try:
                if self._live.closed:
                    self._open()
                with Inbox(self._live) as self._inbox, Inbox(self._monitor, self._note_connections) as self._changes:
                    self._note_connections()
                    await self._follow()
                self.close()  # ZeroMQ does not reconnect to a peer that broke the limit on a message's size.
            except Exception as error:  # Only the kind of error is logged: its text could quote a message.
                self._throttle.warning("fault", "following %s failed with %s", self._endpoint, type(error).__name__)
                self._replica.start_over()
                await asyncio.sleep(1)

    async def _follow(self) -> None:
        """Take batches as they come, until there has been no peer to connect to for a while."""
        heard, quiet, waited = False, False, True
        while True:
            if self._peer_joined:
                self._peer_joined = quiet = False
                await self._catch_up()
            elif frames := self._receive(self._inbox, waited):
                heard, quiet, waited = True, False, False
                self._replica.run.agreement.busy = True
                await self._take_live(frames)
                await self._retry_if_due()
            else:
                for replica in (self._replica, *self._heard):
                    replica.run.agreement.busy, replica.run.agreement.quiet = False, quiet
                quiet, waited = not await self._wait(self._inbox, QUIET), True
                await self._retry_if_due()
                if quiet and not self._peers and not self.endpoints.bind:
                    self._replica.run.agreement.quiet = True
                    return
                if quiet and heard:
                    heard = False
                    # The last batches before a lull may be the ones that were dropped.
                    await self._catch_up(expected=False)

    def _receive(self, inbox: Inbox, waited: bool) -> list[bytes] | None:
        if frames := inbox.receive():
            self._received_at = time.monotonic()
            if not waited:
                self._patience = BACKLOG_PATIENCE
        return frames

    async def _wait(self, inbox: Inbox, timeout: float, keep_place: float = 0) -> bool:
        """Wait for the next message. In a backlog it is already on its way, and newer batches must not overtake it."""
        if self._patience:
            self._patience -= 1
            keep_place = max(keep_place, self._received_at + HANDOVER - time.monotonic())
        if keep_place <= 0:
            self._patience = 0
            return await inbox.wait(timeout)
        place = self._turns.keep_place(self._replica.run.last_batch_time, keep_place)
        try:
            return await inbox.wait(timeout)
        finally:
            if not place.cancel():
                self._patience = 0

    def _note_connections(self) -> None:
        while frames := self._changes.receive():
            left = parse_monitor_message(frames)["event"] == zmq.EVENT_DISCONNECTED
            self._peers = max(self._peers + (-1 if left else 1), 0)
            self._peer_joined |= not left
            self._inbox.wake()
        for replica in (self._replica, *self._heard):
            replica.connected = self.connected

    def _decode(self, frames: list[bytes]) -> Message | None:
        try:
            message = decode_message(frames)
        except MalformedError as error:
            self.malformed += 1
            self._throttle.warning("malformed", "skipped a message from %s: %s", self._endpoint, error)
            return None
        self._replica = self._replica_of(message.rank)
        self._replica.connected = self.connected
        return message

    async def _take_live(self, frames: list[bytes]) -> None:
        if (message := self._decode(frames)) is None:
            await self._turns.run()
            return
        replica, run = self._replica, self._replica.run
        self._heard.add(replica)
        # A number that was seen before is either a batch that the replay brought first, or one of a new run.
        # Only the second can go backwards on the live socket, or be newer than the last batch taken.
        if run.has_taken(message) and (message.sequence < run.last_live or message.time > run.last_batch_time):
            self._restart()
        replica.run.last_live = message.sequence
        if message.sequence > (replica.run.next_sequence or 0):
            await self._catch_up()
        if replica.run.has_taken(message):
            await self._turns.run(replica.run.seen_live(message), message.time)
        else:
            await self._apply(replica, message)

    def _restart(self) -> None:
        log.info("the upstream behind %s has restarted", self._endpoint)
        self._replica.restart()

    async def _apply(self, replica: Replica, message: Message) -> None:
        if replica.run.has_taken(message):
            await self._turns.run()
            return
        gaps = replica.faults.gaps
        replica.run.agreement.busy = True
        await self._turns.run(replica.run.apply(message), message.time)
        self.batches += 1
        if replica.faults.gaps > gaps:
            self._throttle.warning("gap", "events from %s were lost, so residency is absent for now", self._endpoint)

    async def _retry_if_due(self) -> None:
        if self._retry_at is not None and time.monotonic() >= self._retry_at:
            self._retry_at = None
            if self._replica.run.next_sequence is None or not self._replica.run.tracker.device.contents.from_empty:
                await self._catch_up(rebuild=True)

    async def _catch_up(self, rebuild: bool = False, expected: bool = True) -> None:
        """Replay what was missed. With ``rebuild``, replay everything, if the upstream still has its first batch.

        Other subscribers wait briefly for the first reply, if one is ``expected`` and the replay socket is in order.
        """
        if self._replay_endpoint is None:
            return
        touched: set[PublisherRun] = set()
        keep_place = REPLAY_START if expected and self._retry_wait == QUIET else 0
        try:
            while await self._replay_once(rebuild, touched, keep_place):
                rebuild = False
            self._retry_wait = QUIET
        except (TimeoutError, zmq.ZMQError):
            self._throttle.warning("replay", "the replay socket %s does not answer", self._replay_endpoint)
            self._retry_at = time.monotonic() + self._retry_wait
            self._retry_wait = min(self._retry_wait * 2, MAX_RETRY_WAIT)
        finally:
            for run in touched:
                run.catching_up = False

    async def _replay_once(self, rebuild: bool, touched: set[PublisherRun], keep_place: float) -> bool:
        """Make one replay request, and return whether another is needed.

        The request includes the last batch that was taken. If that comes back different, the upstream has restarted.
        The upstream drops the replies that are not read fast enough, and the end marker may be among them.
        """
        position, batches = self._replica.run.next_sequence, self.batches
        start = 0 if rebuild or not position else position - 1
        try:
            async with contextlib.aclosing(self._replayed(start, keep_place)) as messages:
                async for message in messages:
                    replica = self._replica
                    if rebuild and replica.run.next_sequence is not None:
                        if message.sequence > replica.run.first_needed_batch:
                            return False
                        replica.start_over()
                    rebuild, run = False, replica.run
                    if message.sequence + 1 == run.next_sequence and message.time != run.last_batch_time:
                        self._restart()
                        # If this catching up began that run, the replies contradict themselves, and would again.
                        return run not in touched
                    if run.next_sequence is None:
                        run.catching_up = True
                        touched.add(run)
                    elif message.sequence > run.next_sequence and self.batches > batches:
                        return True
                    await self._apply(replica, message)
        except TimeoutError:
            if self.batches == batches:
                raise
            return True
        return False

    async def _replayed(self, start: int, keep_place: float) -> AsyncGenerator[Message]:
        assert self._replay_endpoint is not None
        # A socket for each request, so that a late answer to one is never taken for the next.
        with open_socket(zmq.DEALER, self._replay_endpoint) as dealer, Inbox(dealer) as replies:
            dealer.connect(self._replay_endpoint)
            dealer.send_multipart([b"", start.to_bytes(8)], zmq.NOBLOCK)
            while True:
                if (frames := self._receive(replies, waited=False)) is None:
                    if not await self._wait(replies, REPLAY_TIMEOUT, keep_place):
                        raise TimeoutError
                    keep_place = 0
                elif frames[-2:-1] == [END_OF_REPLAY]:
                    return
                elif message := self._decode(frames):
                    yield message
                else:
                    await self._turns.run()
