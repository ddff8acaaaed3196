"""transformers' ``Cache`` interface, for one request. The work is done by ``ForwardHandler`` and ``RequestRunner``."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from ..blocks.keys import root_key
from ..errors import UnsupportedError
from ..requests.runner import EngineContext, RequestRunner
from .fingerprint import Fingerprinter
from .forward import ForwardHandler
from .patch import InterceptingCache
from .probe import ModelFacts
from .probe.passes import stock_cache
from .state import RequestState


class _LayerView(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """One layer's view of the cache. transformers asks it for lengths and windows."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, cache: "TieredCache", layer: int, window: int | None) -> None:
        self._cache, self._layer, self.sliding_window = cache, layer, window
        self.is_sliding, self.is_initialized, self.record_past = window is not None, True, False

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values"):
            raise UnsupportedError(f"the engine's cache has no {name} tensor: its KV is in blocks, across the tiers")
        raise AttributeError(name)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(key_states, value_states, self._layer)

    def get_seq_length(self) -> int:
        return self._cache.get_seq_length(self._layer)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        first = max(0, length - self.sliding_window + 1) if self.sliding_window else 0
        return length - first + query_length, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True


class _HybridView(_LayerView, LinearAttentionLayer):  # type: ignore[no-untyped-call]
    """The view of a layer that has recurrent state beside its KV."""

    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]
    activate_past_recording = LinearAttentionLayer.activate_past_recording  # type: ignore[assignment]
    is_croppable = LinearAttentionLayer.is_croppable

    def __init__(self, cache: "TieredCache", layer: int, window: int | None, states: int) -> None:
        LinearAttentionLayer.__init__(self, states)
        _LayerView.__init__(self, cache, layer, window)


class TieredCache(InterceptingCache):
    """The cache object that a model is given. ``new_tokens`` is how far the request is expected to grow."""

    is_compileable = False

    def __init__(
        self, context: EngineContext, facts: ModelFacts, fingerprinter: Fingerprinter, salt: str, new_tokens: int = 0
    ) -> None:
        context.store.check_open()
        if not isinstance(salt, str):
            raise TypeError(f"salt must be a string, not {type(salt).__name__}")
        layers: list[Any] = stock_cache(facts.model).layers
        for layer, kind in facts.layout.attention.items():
            if isinstance(layers[layer], LinearAttentionLayer):
                layers[layer] = _HybridView(self, layer, kind.window, layers[layer].number_of_states)
            else:
                layers[layer] = _LayerView(self, layer, kind.window)
        super().__init__(layers=layers)
        self._state = RequestState(facts.state, layers) if facts.state else None
        self.conversation: torch.Tensor | None = None  # The ids that it held when generate ended, if that was all.
        self.fingerprint = fingerprinter.fingerprint()
        root = root_key(self.fingerprint.parts, salt) if context.lookup else None
        self.runner = RequestRunner(context, root, new_tokens, self._state)
        self.handler = ForwardHandler(facts, self.fingerprint, self.runner)

    def __deepcopy__(self, memo: Any) -> Any:
        raise UnsupportedError("the engine's cache cannot be copied: open another with cache_for, which shares blocks")

    def rope_deltas(self) -> torch.Tensor | None:
        return self.handler.positions.offset_at(self.get_seq_length()) if self.handler.positions else None

    def run(self, model: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        return self.handler.handle(
            model, forward, arguments, any(getattr(layer, "record_past", 0) for layer in self.layers)
        )

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        step = self.runner.step
        if step is None:
            self.runner.check_open()
            raise UnsupportedError("pass this cache to the model that the engine was given, not to a part of it")
        step.store(layer_idx, key_states, value_states)
        return step.gather(layer_idx, key_states, value_states) if self.handler.gathers else (key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.runner.columns(layer_idx)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A recurrent layer takes this many of a pass's last tokens one by one."""
        stepwise = self._state.stepwise_tokens() if self._state and self.runner.step else 0
        return max(stepwise, super().get_recurrent_states_to_keep(layer_idx))

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    @property
    def batch_size(self) -> int:
        return len(self.runner.batch.rows) if self.runner.batch else -1

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last ``-tokens_to_remove`` tokens."""
        if tokens_to_remove > 0:
            raise UnsupportedError(f"crop takes the number of tokens to remove, negated: not {tokens_to_remove}")
        self.runner.crop(-int(tokens_to_remove))

    def reset(self) -> None:
        self.runner.reset()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(self.batch_size) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.runner.batch:
            self._select(torch.arange(self.batch_size)[torch.as_tensor(indices, device="cpu")].tolist())

    def _select(self, rows: list[int]) -> None:
        self.runner.select(rows)
        if self.handler.positions:
            self.handler.positions.select(rows)

    def close(self) -> None:
        self.runner.close()
