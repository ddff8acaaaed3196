"""Changes to a model's modules that show in neither its config nor its weights, such as ``gate.top_k = 1``.

They are found by comparison with a model that is built from the same config, without weights. Only the differences go
into the fingerprint, so that of an unedited model does not depend on how a release of transformers names things.
"""

import copy
import logging
import re
from collections.abc import Mapping
from typing import Any

import torch

logger = logging.getLogger(__name__)

_Setting = int | float | None
_HARMLESS = re.compile(
    r"_.*|.*cached"  # The model changes these as it runs.
    r"|training|.*checkpointing|.*drop.*"  # These matter only in training.
    r"|padding_idx|.*_token_id|vocab_size|original_max_seq_len|max_position_embeddings"  # Often left behind the config.
)


class StockModules:
    """The settings of each module of an unedited model, and the classes of those without weights, like activations."""

    def __init__(self, model: Any) -> None:
        self._settings: list[tuple[str, str, _Setting]] = []
        self._classes: dict[str, type] = {}
        for name, module in _unedited(model).named_modules():
            if isinstance(module, torch.nn.Dropout):
                continue
            if not (module._parameters or module._modules):
                self._classes[name] = type(module)
            self._settings += [
                (name, attribute, value)
                for attribute, value in vars(module).items()
                if isinstance(value, _Setting) and not _HARMLESS.fullmatch(attribute)
            ]

    def edits(self, modules: Mapping[str, Any]) -> dict[str, _Setting | str]:
        """How these modules, by name, differ from the stock ones."""
        edits: dict[str, _Setting | str] = {}
        for name, stock_class in self._classes.items():
            if name in modules and type(modules[name]) is not stock_class:
                edits[name] = f"{type(modules[name]).__name__}({modules[name].extra_repr()})"
        for name, attribute, stock in self._settings:
            value = vars(modules[name]).get(attribute, stock) if name in modules else stock
            if isinstance(value, _Setting) and value != stock:
                edits[f"{name}.{attribute}"] = value
        return edits


def _unedited(model: Any) -> Any:
    """Only transformers' own classes are built, since another constructor may load or download anything."""
    problem = "it is not one of transformers' own"
    if stock := next((c for c in type(model).__mro__ if c.__module__.startswith("transformers.models.")), None):
        try:
            config = copy.deepcopy(model.config)
            config.dtype = config.get_text_config(decoder=True).dtype = model.dtype  # Saving turns it into text.
            with torch.random.fork_rng([]), torch.device("meta"):
                return stock(config)
        except Exception as error:
            problem = f"its config does not build a model ({type(error).__name__}: {error})"
    logger.warning(
        "cannot tell whether the modules of this %s were edited before now, since %s. If they were, use a salt",
        type(model).__name__,
        problem,
    )
    return model
