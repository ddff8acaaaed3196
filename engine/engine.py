"""``CacheEngine``, the class that users of the engine work with."""

import logging
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from transformers import Cache

from ..reports.types import Report
from . import prompt_cache
from .blocks.persistence import Persistence
from .blocks.store import PageStore
from .config import BACKENDS, CacheConfig, resolve_backend
from .errors import CacheError, ConfigError, StorageError, UnsupportedError
from .hf.cache import TieredCache
from .hf.call import ForwardCall
from .hf.fingerprint import Fingerprinter, has_adapters
from .hf.generate import GenerateCalls
from .hf.patch import reroute_generate
from .hf.probe import probe_model
from .interrupts import uninterrupted
from .requests.admission import Admission
from .requests.handle import RequestHandle, followed_by
from .requests.prefix_lookup import PrefixLookup
from .requests.remote_prefix import RemotePrefixes
from .requests.runner import EngineContext
from .telemetry.gpu import GpuMonitor
from .telemetry.report import ReportBuilder
from .tiers.free_space import with_sizes

logger = logging.getLogger(__name__)


class CacheEngine:
    """A KV cache for one transformers model, across the device, host memory and disk. Threads may share it.

    Close it, or use it in a ``with`` block, so that what is still in memory reaches the disk tier.
    """

    def __init__(self, model: torch.nn.Module, config: CacheConfig | None = None) -> None:
        config = config or CacheConfig()
        self._model: Any = model
        self._facts = facts = probe_model(model, config.block_tokens)
        self._backend = resolve_backend(config, sliding=facts.layout.sliding, adapters=has_adapters(facts.model))
        self._store = store = PageStore(with_sizes(config, facts.device), facts.layout, facts.device)
        lookup = PrefixLookup(store) if BACKENDS[self._backend].reuses else None
        chunked = not (config.disable_chunked_prefill or self._backend == "none")
        chunk_tokens = config.prefill_chunk_tokens if chunked else None
        remote = RemotePrefixes(store.tiers.remote, store, lookup) if store.tiers.remote and lookup else None
        self._context = EngineContext(store, Admission(store), Persistence(store), lookup, chunk_tokens, remote)
        self._attachments: set[ExitStack] = set()
        self._fingerprinter = Fingerprinter(facts)
        self._new_cache = partial(TieredCache, self._context, facts, self._fingerprinter)
        self._generation = GenerateCalls(facts, self._context, self._new_cache)
        self._gpu = GpuMonitor(facts.device)
        self._reports = ReportBuilder(
            model=str(facts.model.name_or_path or facts.model.config.model_type),
            prefix_cache_backend=self._backend,
            reuses_prefixes=lookup is not None,
            has_remote_tier=remote is not None,
            tiers=store.tiers.backends,
            counters=store.counters,
            forecast=lookup.forecast if lookup else None,
            gpu=self._gpu,
        )
        logger.info("prefix cache backend: %s", self._backend)
        if facts.gather_reason:
            logger.warning(
                "the attention of %s cannot be replaced, since %s. The engine gathers one layer at a time, so "
                "working memory grows with the context",
                type(facts.model).__name__,
                facts.gather_reason,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(self, *args: Any, salt: str = "", handle: RequestHandle | None = None, **kwargs: Any) -> Any:
        """``model.generate``, with its arguments and its result. Requests share blocks only under the same ``salt``.

        ``handle`` tells what this call reused, and lets another thread cancel it.
        """
        with followed_by(handle):
            return self._generation.run(self._model.generate, args, kwargs, salt)

    def max_sequence_tokens(self) -> int | None:
        """The longest sequence, prompt and answer, that the budgets hold. ``None`` if they hold one of any length."""
        lengths = range(1 << 48)
        fitting = bisect_right(lengths, self._store.tiers.total_slots, key=self._store.layout.most_pages)
        return fitting - 1 if fitting < len(lengths) else None

    def attach(self, *, salt: str = "") -> ExitStack:
        """Send ``model.generate`` through the engine, in every thread, until the result or the engine is closed.

        Use it in a ``with`` block. A call may give a ``salt`` of its own.
        """
        self._store.check_open()

        def route(generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return self._generation.route(generate, args, kwargs, kwargs.pop("salt", salt))

        attachment = ExitStack()
        attachment.enter_context(reroute_generate(self._facts.model, route))
        attachment.callback(self._attachments.remove, attachment)
        self._attachments.add(attachment)
        return attachment

    @contextmanager
    def cache_for(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, *, salt: str = ""
    ) -> Iterator[Cache]:
        """A cache that holds the longest known prefix of ``input_ids``, short of the last token.

        Pass the model the tokens from ``cache.get_seq_length()`` on.
        """
        call = self._prompt(input_ids, attention_mask)
        with closing(self._new_cache(salt)) as cache:
            cache.handler.look_up(call, call.width - 1)
            yield cache

    def _prompt(self, input_ids: torch.Tensor, mask: torch.Tensor | None = None) -> ForwardCall:
        ids = isinstance(input_ids, torch.Tensor) and input_ids.dtype in (torch.int32, torch.int64)
        if not ids or input_ids.ndim != 2 or 0 in input_ids.shape:
            raise UnsupportedError("input_ids must be a tensor of token ids, of shape (sequences, tokens), not empty")
        if mask is not None and mask.shape != input_ids.shape:
            raise UnsupportedError(f"attention_mask must have the shape of input_ids, {tuple(input_ids.shape)}")
        positions = None if mask is None else mask.long().cumsum(-1) - 1
        arguments = {"input_ids": input_ids, "attention_mask": mask, "position_ids": positions}
        return ForwardCall(arguments, 0, self._facts)

    def save_prompt_cache(self, path: str | os.PathLike[str], input_ids: torch.Tensor, *, salt: str = "") -> int:
        """Save the full blocks of one prompt as the new folder ``path``, and return how many tokens they hold."""
        self._require_lookup()
        facts, size = self._facts, self._store.layout.block_tokens
        with self._counting_failure(f"cannot save a prompt cache as {path}"):
            call = self._prompt(input_ids)
            if call.rows != 1 or call.width < size:
                raise UnsupportedError(f"a prompt cache takes one sequence of at least block_tokens ({size}) tokens")
            prompt_cache.check_target(Path(path))
            ids = input_ids[:, : call.width // size * size].to(facts.device)
            prompt = self._prompt(ids)
            with closing(self._new_cache(salt)) as cache:
                cache.handler.look_up(prompt, ids.shape[1] - 1)
                last_only = {"logits_to_keep": 1} if "logits_to_keep" in facts.arguments else {}
                self._model(ids[:, cache.get_seq_length() :], **last_only, **{facts.cache_argument: cache})
                with cache.runner.locked():
                    batch = cache.runner.batch
                    if batch is None or len(batch.rows[0].tokens) != ids.shape[1]:
                        reason = cache.handler.why_private(prompt) or "a forward hook changes the model's activations"
                        raise UnsupportedError(f"this prompt's KV cannot be reused: {reason}")
                    prompt_cache.save(Path(path), batch.rows[0], cache.fingerprint.parts, self._store)
        return int(ids.shape[1])

    def load_prompt_cache(self, path: str | os.PathLike[str], *, salt: str = "") -> torch.Tensor:
        """Make a saved prefix known, and return its ``input_ids``. Its shards are read when a prompt needs them."""
        prompt_caches = self._require_lookup().prompt_caches
        fingerprint = self._fingerprinter.fingerprint()
        with self._counting_failure(f"cannot load the prompt cache {path}"), self._store.locked():
            tokens = prompt_caches.load(Path(path), fingerprint.parts, salt)
        return torch.tensor([tokens], dtype=torch.long, device=self._facts.device)

    def _require_lookup(self) -> PrefixLookup:
        self._store.check_open()
        if self._context.lookup is None:
            raise ConfigError(f"prompt caches need a backend that reuses prefixes, and {self._backend} does not")
        return self._context.lookup

    @contextmanager
    def _counting_failure(self, attempt: str) -> Iterator[None]:
        try:
            yield
        except (CacheError, OSError) as error:
            self._store.counters.count(None, failures=1)
            if isinstance(error, CacheError):
                raise
            raise StorageError(f"{attempt}: {error.strerror}") from None

    def persist(self) -> None:
        """Copy every reusable block to the disk tier, and return when they are there. Requests go on meanwhile.

        It also waits for the writes to the remote tier.
        """
        self._store.check_open()
        if not (self._store.tiers.storage or self._context.remote):
            raise ConfigError("persist needs a disk tier: give disk_budget and disk_path")
        if self._store.tiers.storage and not self._context.persistence.persist():
            logger.warning(
                "disk_budget has no room for all reusable blocks, so only the most recently used are on disk"
            )
        if self._context.remote:
            self._context.remote.uploads.wait()

    def flush(self) -> None:
        """Wait for the transfers that run in the background, those to the remote tier included."""
        with self._store.locked():
            self._store.transfers.finish_all()
        if self._context.remote:
            self._context.remote.uploads.wait()

    def report(self) -> Report:
        """A consistent snapshot. Any thread may ask at any time, even after ``close``."""
        return self._reports.build()

    @uninterrupted()
    def close(self) -> None:
        """End the open requests, write reusable blocks to the disk tier if there is one, and free the memory."""
        with self._store.locked():
            if self._store.closed:
                return
            self._store.closed = True
        self._gpu.close()
        for attachment in list(self._attachments):
            attachment.close()
        for request in list(self._context.open_requests):
            request.close()
        try:
            self._context.persistence.stop()
            with suppress(StorageError):  # It has been logged and counted.
                self._context.persistence.persist()
        finally:
            if self._context.remote:
                self._context.remote.uploads.close()
            with self._store.locked():
                self._store.close()
