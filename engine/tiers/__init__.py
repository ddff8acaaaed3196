"""The places that hold KV bytes: device memory, host memory and storage.

A storage tier is the module of its name in this folder. Its ``BACKEND`` is a ``TierBackend`` class that takes
``(config, budget, layout)``. The module is imported only if ``CacheConfig`` gives the tier a budget.
"""

import importlib
from typing import Any

from ...reports.tiers import Tier


def storage_backend(tier: Tier) -> Any:
    return importlib.import_module(f".{tier}", __name__).BACKEND
