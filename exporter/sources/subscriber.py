"""Following one ZeroMQ publisher of KV events: order, gaps, restarts, and catching up through its replay socket."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Callable

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ...collectors.events.replica import Replica
from ...collectors.events.run import PublisherRun
from ...collectors.events.wire import END_OF_REPLAY, MAX_MESSAGE_BYTES, MalformedError, Message, decode_message
from ...common.log_throttle import LogThrottle
from .turns import Turns

# ZeroMQ can limit a queue only by its number of messages, so ours is as short as can be. A backlog waits in the
# kernel's buffer, which is limited in bytes, and then at the publisher, which keeps those batches for replay anyway.
QUEUED_MESSAGES = 1
KERNEL_BUFFER_BYTES = 256 * 1024
REPLAY_TIMEOUT = 2.0
QUIET = 5.0
MAX_RETRY_WAIT = 300.0

log = logging.getLogger("kvgauge.events")


class Subscriber:
    """Receives one publisher's batches, and applies them in order to the replica that ``replica_of`` gives a rank.

    The constructor raises ``ValueError`` if the endpoint cannot be used.
    """

    def __init__(
        self,
        endpoint: str,
        bind: bool,
        replay: str | None,
        replica_of: Callable[[int | None], Replica],
        turns: Turns,
    ) -> None:
        self._turns = turns
        self._endpoint = endpoint
        self._bind = bind
        self._replay_endpoint = replay
        self._replica_of = replica_of
        self._replica = replica_of(None)
        self._throttle = LogThrottle(log)
        self._last_live: dict[Replica, int] = {}
        self._peers = 0
        self._retry_at: float | None = None
        self._retry_wait = QUIET
        self.batches = 0
        self.malformed = 0
        self._open()

    def _socket(self, kind: int, endpoint: str) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.linger, socket.rcvhwm, socket.maxmsgsize = 0, QUEUED_MESSAGES, MAX_MESSAGE_BYTES
        socket.rcvbuf = KERNEL_BUFFER_BYTES
        socket.ipv6 = "[" in endpoint
        return socket

    def _open(self) -> None:
        self._live = self._socket(zmq.SUB, self._endpoint)
        self._live.subscribe(b"")
        self._monitor = self._live.get_monitor_socket(zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        try:
            (self._live.bind if self._bind else self._live.connect)(self._endpoint)
        except zmq.ZMQError as error:
            self._close()
            action, cause = "bind" if self._bind else "connect to", zmq.strerror(error.errno or 0)
            raise ValueError(f"cannot {action} {self._endpoint} for KV events: {cause}") from None

    def _close(self) -> None:
        if not self._live.closed:
            self._live.disable_monitor()
            self._monitor.close(linger=0)
            self._live.close()

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except asyncio.CancelledError:
                self._close()
                raise
            except Exception as error:  # Only the kind of error is logged: its text could quote a message.
                self._throttle.warning("fault", "following %s failed with %s", self._endpoint, type(error).__name__)
                self._replica.start_over()
                await asyncio.sleep(1)

    async def _follow(self) -> None:
        heard = False
        while True:
            ready = await _readable(QUIET, self._live, self._monitor)
            if self._note_connections():
                await self._catch_up()
            while frames := _receive(self._live):
                heard = self._replica.run.agreement.busy = True
                await self._take_live(frames)
                await self._retry_if_due()
            for replica in (self._replica, *self._last_live):
                replica.run.agreement.busy, replica.run.agreement.quiet = False, not ready
            await self._retry_if_due()
            if not ready and not self._peers and not self._bind:
                # ZeroMQ does not reconnect to a peer that broke the limit on a message's size.
                self._close()
                self._open()
            elif not ready and heard:
                heard = False
                await self._catch_up()  # The last batches before a lull may be the ones that were dropped.

    def _note_connections(self) -> bool:
        joined = False
        while frames := _receive(self._monitor):
            left = parse_monitor_message(frames)["event"] == zmq.EVENT_DISCONNECTED
            self._peers = max(self._peers + (-1 if left else 1), 0)
            joined |= not left
        for replica in (self._replica, *self._last_live):
            replica.connected = self._peers > 0
        return joined

    def _decode(self, frames: list[bytes]) -> Message | None:
        try:
            message = decode_message(frames)
        except MalformedError as error:
            self.malformed += 1
            self._throttle.warning("malformed", "skipped a message from %s: %s", self._endpoint, error)
            return None
        self._replica = self._replica_of(message.rank)
        self._replica.connected = self._peers > 0
        return message

    async def _take_live(self, frames: list[bytes]) -> None:
        if (message := self._decode(frames)) is None:
            await self._turns.run()
            return
        replica, run = self._replica, self._replica.run
        last_live, self._last_live[replica] = self._last_live.get(replica, -1), message.sequence
        # A number that was seen before is either a batch that the replay brought first, or one of a new run.
        # Only the second can go backwards on the live socket, or be newer than the last batch taken.
        if run.has_taken(message) and (message.sequence < last_live or message.time > run.last_batch_time):
            self._restart()
        if message.sequence > (replica.run.next_sequence or 0):
            await self._catch_up()
        if replica.run.has_taken(message):
            await self._turns.run(replica.run.seen_live(message))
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
        await self._turns.run(replica.run.apply(message))
        self.batches += 1
        if replica.faults.gaps > gaps:
            self._throttle.warning("gap", "events from %s were lost, so residency is absent for now", self._endpoint)

    async def _retry_if_due(self) -> None:
        if self._retry_at is not None and time.monotonic() >= self._retry_at:
            self._retry_at = None
            if self._replica.run.next_sequence is None or not self._replica.run.tracker.device.contents.from_empty:
                await self._catch_up(rebuild=True)

    async def _catch_up(self, rebuild: bool = False) -> None:
        """Replay what was missed. With ``rebuild``, replay everything, if the upstream still has its first batch."""
        if self._replay_endpoint is None:
            return
        touched: set[PublisherRun] = set()
        try:
            while await self._replay_once(rebuild, touched):
                rebuild = False
            self._retry_wait = QUIET
        except (TimeoutError, zmq.ZMQError):
            self._throttle.warning("replay", "the replay socket %s does not answer", self._replay_endpoint)
            self._retry_at = time.monotonic() + self._retry_wait
            self._retry_wait = min(self._retry_wait * 2, MAX_RETRY_WAIT)
        finally:
            for run in touched:
                run.catching_up = False

    async def _replay_once(self, rebuild: bool, touched: set[PublisherRun]) -> bool:
        """Make one replay request, and return whether another is needed.

        The request includes the last batch that was taken. If that comes back different, the upstream has restarted.
        The upstream drops the replies that are not read fast enough, and the end marker may be among them.
        """
        position, batches = self._replica.run.next_sequence, self.batches
        start = 0 if rebuild or not position else position - 1
        try:
            async with contextlib.aclosing(self._replayed(start)) as messages:
                async for message in messages:
                    replica = self._replica
                    if rebuild and replica.run.next_sequence is not None:
                        if message.sequence > replica.run.first_needed_batch:
                            return False
                        replica.start_over()
                    rebuild, run = False, replica.run
                    if message.sequence + 1 == run.next_sequence and message.time != run.last_batch_time:
                        self._restart()
                        return True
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

    async def _replayed(self, start: int) -> AsyncGenerator[Message]:
        assert self._replay_endpoint is not None
        # A socket for each request, so that a late answer to one is never taken for the next.
        with self._socket(zmq.DEALER, self._replay_endpoint) as dealer:
            dealer.connect(self._replay_endpoint)
            dealer.send_multipart([b"", start.to_bytes(8)], zmq.NOBLOCK)
            while True:
                if (frames := _receive(dealer)) is None:
                    if not await _readable(REPLAY_TIMEOUT, dealer):
                        raise TimeoutError
                elif frames[-2:-1] == [END_OF_REPLAY]:
                    return
                elif message := self._decode(frames):
                    yield message
                else:
                    await self._turns.run()


def _receive(socket: zmq.Socket[bytes]) -> list[bytes] | None:
    try:
        return socket.recv_multipart(zmq.NOBLOCK)
    except zmq.Again:
        return None


async def _readable(timeout: float, *sockets: zmq.Socket[bytes]) -> bool:
    poller = zmq.asyncio.Poller()
    for socket in sockets:
        poller.register(socket, zmq.POLLIN)
    return bool(await poller.poll(int(timeout * 1000)))
