"""A tiered KV cache for transformers models, which reports where every block is."""

from .config import CacheConfig
from .engine import CacheEngine
from .errors import BudgetError, CacheError, ConfigError, RequestCancelledError, StorageError, UnsupportedError
from .requests.handle import RequestHandle

__all__ = [
    "BudgetError",
    "CacheConfig",
    "CacheEngine",
    "CacheError",
    "ConfigError",
    "RequestCancelledError",
    "RequestHandle",
    "StorageError",
    "UnsupportedError",
]
