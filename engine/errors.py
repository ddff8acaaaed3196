"""The errors that the engine raises. Each message names the cause and the fix."""


class CacheError(Exception):
    """The base of the engine's errors."""


class ConfigError(CacheError, ValueError):
    """Options that are invalid, or that contradict each other or the model."""


class UnsupportedError(CacheError, ValueError):
    """A model or a call that the engine cannot compute exactly, and so does not compute."""


class BudgetError(CacheError, ValueError):
    """The budgets cannot hold what running requests need."""


class RequestCancelledError(CacheError):
    """A request ended early, because its ``RequestHandle`` was cancelled."""


class StorageError(CacheError, OSError):
    """A file or folder that cannot be used, or whose contents are wrong."""


class LostCopyError(StorageError):
    """A stored copy of KV is known to be missing or damaged. Any other ``StorageError`` may pass by itself."""
