"""The adapters, one for each kind of upstream. Each module has an ``ADAPTER``, and is found by being here."""

import importlib
import pkgutil

from ..adapter import Adapter

ADAPTERS: tuple[Adapter, ...] = tuple(
    importlib.import_module(f".{module.name}", __name__).ADAPTER
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
)
