"""The engine's options, and the one function that turns them into a prefix-cache backend."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..common.units import parse_budget
from ..reports.tiers import STORAGE_TIERS, TIERS, Tier
from .errors import ConfigError


class PrefixCacheKind(NamedTuple):
    """A kind of prefix cache: whether it reuses prefixes, whether it uses lower tiers, and what it needs of a model."""

    reuses: bool
    spills: bool
    needs: Literal["sliding-window layers", "adapters"] | None = None


BACKENDS = {
    "none": PrefixCacheKind(reuses=False, spills=True),
    "chunk": PrefixCacheKind(reuses=False, spills=True),
    "swa_chunk": PrefixCacheKind(reuses=False, spills=True, needs="sliding-window layers"),
    "radix": PrefixCacheKind(reuses=True, spills=False),
    "swa_radix": PrefixCacheKind(reuses=True, spills=False, needs="sliding-window layers"),
    "lora": PrefixCacheKind(reuses=True, spills=False, needs="adapters"),
    "hierarchical": PrefixCacheKind(reuses=True, spills=True),
    "lmcache": PrefixCacheKind(reuses=True, spills=True),
}
_SGLANG_ONLY = {"radix_cpp": "radix", "hierarchical_cpp": "hierarchical"}
LMCACHE_EXAMPLE = '{"type": "fs", "base_path": "/mnt/shared/kv"}'
_LONGEST_TIMEOUT = 3600
_MINIMUMS = {
    "block_tokens": 1,
    "prefill_chunk_tokens": 1,
    "protected_recent_blocks": 0,
    "protected_prefix_blocks": 0,
    "disk_queue_capacity": 1,
}


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """Budgets and options. A budget is a number of bytes, a size such as ``"512MiB"``, or a share such as ``"50%"``."""

    device_budget: int | str = "1GiB"
    host_budget: int | str | None = None
    disk_budget: int | str | None = None
    disk_path: str | os.PathLike[str] | None = None
    block_tokens: int = 256
    prefill_chunk_tokens: int = 1024
    protected_recent_blocks: int = 1
    protected_prefix_blocks: int = 0
    disk_queue_capacity: int = 16
    enable_hierarchical_cache: bool = False
    disable_radix_cache: bool = False
    disable_chunked_prefill: bool = False
    prefix_cache_backend: str | None = None
    remote_url: str | None = field(default=None, repr=False)  # This and the adapter may hold credentials.
    remote_password_file: str | os.PathLike[str] | None = None
    remote_timeout: float = 3.0
    lmcache_adapter: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, least in _MINIMUMS.items():
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ConfigError(f"{name} is {value!r}: it must be a whole number, {least} or more")
        for name in _budget_options(self).values():
            if (size := getattr(self, name)) is not None or name == "device_budget":
                try:
                    object.__setattr__(self, name, parse_budget(size))
                except ValueError as error:
                    raise ConfigError(f"{name}: {error}") from None
        if self.disk_budget and not self.disk_path:
            raise ConfigError("disk_budget needs disk_path: name the folder that the blocks go to")
        if self.disk_path and self.disk_budget is None:
            raise ConfigError("disk_path needs disk_budget: say how much the folder may hold, such as 10GiB")
        _check_flags(self)
        _check_remote(self)


def _budget_options(config: CacheConfig) -> dict[Tier, str]:
    """The tiers that the engine can use are those that have a budget option."""
    return {tier: f"{tier}_budget" for tier in TIERS if hasattr(config, f"{tier}_budget")}


def _has_storage(config: CacheConfig) -> bool:
    return any(getattr(config, option) for tier, option in _budget_options(config).items() if tier in STORAGE_TIERS)


def has_remote_tier(config: CacheConfig) -> bool:
    return bool(config.remote_url or config.lmcache_adapter)


def budget_shares(config: CacheConfig) -> dict[str, float]:
    """The budget options that are a share of what is free, each as a fraction."""
    given = {option: getattr(config, option) for option in _budget_options(config).values()}
    return {option: float(share.removesuffix("%")) / 100 for option, share in given.items() if isinstance(share, str)}


def budgets(config: CacheConfig) -> dict[Tier, int]:
    """Bytes for each tier. If a hierarchy is asked for with no lower tier, the host gets twice the device's budget."""
    sizes = {tier: int(getattr(config, option) or 0) for tier, option in _budget_options(config).items()}
    hierarchical = config.enable_hierarchical_cache or config.prefix_cache_backend == "hierarchical"
    if hierarchical and config.host_budget is None and not _has_storage(config):
        sizes["host"] = 2 * sizes["device"]
    return sizes


def resolve_backend(config: CacheConfig, *, sliding: bool, adapters: bool) -> str:
    """The backend that these options mean for a model with or without sliding-window layers and adapters."""
    if name := config.prefix_cache_backend:
        needs = BACKENDS[name].needs
        if needs and not (adapters if needs == "adapters" else sliding):
            raise ConfigError(f"prefix_cache_backend={name} is for a model with {needs}, and this model has none")
        return name
    if config.disable_radix_cache:
        return "none" if config.disable_chunked_prefill else "swa_chunk" if sliding else "chunk"
    if config.lmcache_adapter:
        return "lmcache"
    if config.enable_hierarchical_cache or config.host_budget or _has_storage(config) or config.remote_url:
        return "hierarchical"
    return "swa_radix" if sliding else "lora" if adapters else "radix"


def _check_flags(config: CacheConfig) -> None:
    name = config.prefix_cache_backend
    if name in _SGLANG_ONLY:
        raise ConfigError(f"prefix_cache_backend={name} exists only in SGLang: use {_SGLANG_ONLY[name]} instead")
    if name is not None and name not in BACKENDS:
        raise ConfigError(f"prefix_cache_backend={name} is unknown: choose one of {', '.join(BACKENDS)}")

    no_lower_tier = config.host_budget == 0 and not (_has_storage(config) or has_remote_tier(config))
    clashes = [
        ("enable_hierarchical_cache", "disable_radix_cache", config.disable_radix_cache),
        ("enable_hierarchical_cache", "host_budget=0", no_lower_tier),
        ("remote_url", "disable_radix_cache", config.disable_radix_cache),
        ("lmcache_adapter", "disable_radix_cache", config.disable_radix_cache),
        ("lmcache_adapter", "remote_url", bool(config.remote_url)),
        ("lmcache_adapter", "enable_hierarchical_cache", config.enable_hierarchical_cache),
    ]
    if name:
        backend, named = BACKENDS[name], f"prefix_cache_backend={name}"
        clashes += [
            ("enable_hierarchical_cache", named, name != "hierarchical"),
            ("remote_url", named, name != "hierarchical"),
            ("lmcache_adapter", named, name != "lmcache"),
            ("disable_radix_cache", named, backend.reuses),
            ("disable_chunked_prefill", named, name.endswith("chunk")),
            *(
                (option, named, not backend.spills)
                for tier, option in _budget_options(config).items()
                if tier != "device"
            ),
        ]
        if name == "hierarchical" and no_lower_tier:
            raise ConfigError(f"host_budget=0 contradicts {named}: drop one of them")
    for option, other, clash in clashes:
        if clash and getattr(config, option):
            raise ConfigError(f"{option} contradicts {other}: drop one of them")


def _check_remote(config: CacheConfig) -> None:
    if type(config.remote_timeout) not in (int, float) or not 0 < config.remote_timeout <= _LONGEST_TIMEOUT:
        raise ConfigError(f"remote_timeout is {config.remote_timeout!r}: give seconds, above 0 and up to an hour")
    for option in ("remote_url", "lmcache_adapter"):
        if not isinstance(getattr(config, option), str | None):
            raise ConfigError(f"{option} must be a string")
    if config.remote_password_file and not config.remote_url:
        raise ConfigError("remote_password_file needs remote_url: name the server, such as redis://valkey:6379")
    if config.prefix_cache_backend == "lmcache" and not config.lmcache_adapter:
        raise ConfigError(
            f"prefix_cache_backend=lmcache needs lmcache_adapter, such as {LMCACHE_EXAMPLE}. For Valkey or Redis, "
            "give remote_url instead"
        )
