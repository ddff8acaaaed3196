"""A tiered KV cache for transformers models, which reports where every block is."""

from .config import CacheConfig
from .engine import CacheEngine
from .errors import BudgetError, CacheError, ConfigError, StorageError, UnsupportedError

__all__ = [
    "BudgetError",
    "CacheConfig",
    "CacheEngine",
    "CacheError",
    "ConfigError",
    "StorageError",
    "UnsupportedError",
]
