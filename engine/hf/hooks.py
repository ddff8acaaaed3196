"""Noticing forward hooks that change a model's activations.

Such a hook changes KV in a way that no fingerprint covers, so that KV is not shared. Hooks that only read are fine.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# transformers leaves these on a model once it has been asked for hidden states.
_RECORDERS = "transformers.utils.output_capturing"


class HookWatcher:
    """Compares what goes into each module's hooks with what comes out, in the calling thread."""

    def __init__(self, model: Any) -> None:
        # A hook on the model itself runs outside the engine, and one on its output head runs after all KV is made.
        outside = (model, model.get_output_embeddings())
        self._modules = [module for module in model.modules() if module not in outside]
        self._before: list[torch.Tensor] = []
        self._thread: int | None = None
        self.changed_activations = False

    def any_hooks(self) -> bool:
        return any(_any_foreign([*m._forward_pre_hooks.values(), *m._forward_hooks.values()]) for m in self._modules)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with ExitStack() as ours:
            for module in self._modules:
                if module._forward_pre_hooks and _any_foreign(module._forward_pre_hooks.values()):
                    ours.enter_context(module.register_forward_pre_hook(self._keep, prepend=True, with_kwargs=True))
                    ours.enter_context(module.register_forward_pre_hook(self._compare, with_kwargs=True))
                if module._forward_hooks and _any_foreign(module._forward_hooks.values()):
                    ours.enter_context(module.register_forward_hook(self._keep, prepend=True))
                    ours.enter_context(module.register_forward_hook(self._compare))
            yield

    def _keep(self, _: Any, *values: Any) -> None:
        if threading.get_ident() == self._thread:
            self._before = [tensor.clone() for tensor in _tensors(values)]  # A hook may write in place.

    def _compare(self, _: Any, *values: Any) -> None:
        if threading.get_ident() == self._thread:
            before, after, self._before = self._before, _tensors(values), []
            self.changed_activations |= len(before) != len(after) or not all(map(_same, before, after))


def _any_foreign(hooks: Iterable[Any]) -> bool:
    return any(getattr(hook, "__module__", None) != _RECORDERS for hook in hooks)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)
