"""A remote store on one of LMCache's storage adapters, which it calls L2 adapters."""

import json
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...config import LMCACHE_EXAMPLE, CacheConfig
from ...errors import ConfigError

try:
    from lmcache.v1.distributed.api import ObjectKey
    from lmcache.v1.distributed.l2_adapters import create_l2_adapter
    from lmcache.v1.distributed.l2_adapters.config import get_l2_adapter_config_class
    from lmcache.v1.memory_management import BytesBufferMemoryObj
    from lmcache.v1.platform import consume_fd
except ImportError as error:
    raise ConfigError(
        f"prefix_cache_backend=lmcache needs the lmcache extra ({error}): install kvgauge again with [lmcache] added"
    ) from None


class LMCacheStore:
    """Makes one call of the adapter at a time, because all callers would share its signal that a task has ended."""

    def __init__(self, config: CacheConfig) -> None:
        self._timeout, self._lock, self._adapter = config.remote_timeout, threading.Lock(), None
        try:
            self._settings = settings = json.loads(config.lmcache_adapter or "")
            kind = settings["type"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ConfigError(f"lmcache_adapter must be a JSON object with a type, such as {LMCACHE_EXAMPLE}") from None
        self.name = f"LMCache's {kind} adapter"
        try:
            self._config = get_l2_adapter_config_class(kind).from_dict(settings)
        except Exception as error:
            raise ConfigError(f"LMCache refuses lmcache_adapter: {self.explain(error)}") from None

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Some adapters never reconnect, so each failure closes it. That also ends its use of the caller's buffers."""
        if not self._lock.acquire(timeout=self._timeout):
            raise TimeoutError("an earlier call has not ended")
        try:
            self._adapter = self._adapter or create_l2_adapter(self._config)
            yield self._adapter
        except Exception:
            self._close()
            raise
        finally:
            self._lock.release()

    def _result(self, signal: int, query: Callable[[], Any]) -> Any:
        deadline, poll = time.monotonic() + self._timeout, select.poll()
        poll.register(signal, select.POLLIN)
        while (result := query()) is None:
            if not poll.poll(1000 * max(0.0, deadline - time.monotonic())):
                raise TimeoutError("it took longer than remote_timeout")
            consume_fd(signal)
        return result

    def find(self, names: Sequence[str]) -> list[bool]:
        keys = _keys(names)
        with self._opened() as adapter:
            task = adapter.submit_lookup_and_lock_task(keys, {})
            bits = self._result(
                adapter.get_lookup_and_lock_event_fd(), lambda: adapter.query_lookup_and_lock_result(task)
            )
            found = [bool(bits.test(number)) for number in range(len(keys))]
            adapter.submit_unlock([key for key, there in zip(keys, found, strict=True) if there])
        return found

    def get(self, sizes: Mapping[str, int]) -> list[bytearray | None]:
        buffers = [bytearray(size) for size in sizes.values()]
        with self._opened() as adapter:
            task = adapter.submit_load_task(_keys(sizes), list(map(BytesBufferMemoryObj, buffers)))
            bits = self._result(adapter.get_load_event_fd(), lambda: adapter.query_load_result(task))
        return [buffer if bits.test(number) else None for number, buffer in enumerate(buffers)]

    def put(self, name: str, value: bytes) -> None:
        keys, buffer = _keys([name]), bytearray(value)
        with self._opened() as adapter:
            adapter.delete(keys)  # An adapter keeps the value that it has, even a damaged one.
            task = adapter.submit_store_task(keys, [BytesBufferMemoryObj(buffer)])
            result = self._result(adapter.get_store_event_fd(), lambda: adapter.pop_completed_store_tasks().get(task))
            if not result.is_successful():
                raise OSError("the value was refused, and LMCache's own log says why")

    def explain(self, error: Exception) -> str:
        text = str(error).rstrip(".") or type(error).__name__
        for option, value in self._settings.items():
            if value and any(word in option for word in ("password", "secret", "token", "key")):
                text = text.replace(str(value), "***")
        return text

    def _close(self) -> None:
        adapter, self._adapter = self._adapter, None
        if adapter:
            adapter.close()

    def close(self) -> None:
        with self._lock:
            self._close()


def _keys(names: Iterable[str]) -> list[Any]:
    return [ObjectKey(chunk_hash=name.encode(), model_name="kvgauge", kv_rank=0) for name in names]
