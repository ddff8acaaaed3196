"""The engine's options, and the one function that turns them into a prefix-cache backend."""

import os
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..common.units import parse_size
from .errors import ConfigError

Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = ("device", "host", "disk")


class Backend(NamedTuple):
    """What a backend's name promises."""

    reuses: bool
    spills: bool
    needs: Literal["sliding-window layers", "adapters"] | None = None


BACKENDS = {
    "none": Backend(reuses=False, spills=True),
    "chunk": Backend(reuses=False, spills=True),
    "swa_chunk": Backend(reuses=False, spills=True, needs="sliding-window layers"),
    "radix": Backend(reuses=True, spills=False),
    "swa_radix": Backend(reuses=True, spills=False, needs="sliding-window layers"),
    "lora": Backend(reuses=True, spills=False, needs="adapters"),
    "hierarchical": Backend(reuses=True, spills=True),
}
_SGLANG_ONLY = {"radix_cpp": "radix", "hierarchical_cpp": "hierarchical", "lmcache": "hierarchical"}
_LEAST = {
    "block_tokens": 1,
    "prefill_chunk_tokens": 1,
    "protected_recent_blocks": 0,
    "protected_prefix_blocks": 0,
    "disk_queue_capacity": 1,
}


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """Budgets and options. A size is a number of bytes, or text such as ``"512MiB"``."""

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

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ConfigError(f"{name} is {value!r}: it must be a whole number, {least} or more")
        for name in ("device_budget", "host_budget", "disk_budget"):
            if (size := getattr(self, name)) is not None or name == "device_budget":
                try:
                    object.__setattr__(self, name, parse_size(size))
                except ValueError as error:
                    raise ConfigError(f"{name}: {error}") from None
        if self.disk_budget and not self.disk_path:
            raise ConfigError("disk_budget needs disk_path: name the folder that the blocks go to")
        if self.disk_path and self.disk_budget is None:
            raise ConfigError("disk_path needs disk_budget: say how much the folder may hold, such as 10GiB")
        _check_flags(self)


def budgets(config: CacheConfig) -> dict[Tier, int]:
    """Bytes for each tier. A hierarchy that is asked for with no lower tier gets twice the device's on the host."""
    device, host, disk = (int(size or 0) for size in (config.device_budget, config.host_budget, config.disk_budget))
    if config.enable_hierarchical_cache or config.prefix_cache_backend == "hierarchical":
        host = 2 * device if config.host_budget is None and not disk else host
    return {"device": device, "host": host, "disk": disk}


def resolve_backend(config: CacheConfig, *, sliding: bool, adapters: bool) -> str:
    """The backend that these options mean for a model with or without sliding-window layers and adapters."""
    if name := config.prefix_cache_backend:
        needs = BACKENDS[name].needs
        if needs and not (adapters if needs == "adapters" else sliding):
            raise ConfigError(f"prefix_cache_backend={name} is for a model with {needs}, and this model has none")
        return name
    if config.disable_radix_cache:
        return "none" if config.disable_chunked_prefill else "swa_chunk" if sliding else "chunk"
    if config.enable_hierarchical_cache or config.host_budget or config.disk_budget:
        return "hierarchical"
    return "swa_radix" if sliding else "lora" if adapters else "radix"


def _check_flags(config: CacheConfig) -> None:
    name = config.prefix_cache_backend
    if name in _SGLANG_ONLY:
        raise ConfigError(f"prefix_cache_backend={name} exists only in SGLang: use {_SGLANG_ONLY[name]} instead")
    if name is not None and name not in BACKENDS:
        raise ConfigError(f"prefix_cache_backend={name} is unknown: choose one of {', '.join(BACKENDS)}")

    no_lower_tier = config.host_budget == 0 and not config.disk_budget
    clashes = [
        ("enable_hierarchical_cache", "disable_radix_cache", config.disable_radix_cache),
        ("enable_hierarchical_cache", "host_budget=0", no_lower_tier),
    ]
    if name:
        backend, named = BACKENDS[name], f"prefix_cache_backend={name}"
        clashes += [
            ("enable_hierarchical_cache", named, name != "hierarchical"),
            ("disable_radix_cache", named, backend.reuses),
            ("disable_chunked_prefill", named, name.endswith("chunk")),
            ("host_budget", named, not backend.spills),
            ("disk_budget", named, not backend.spills),
        ]
        if name == "hierarchical" and no_lower_tier:
            raise ConfigError(f"host_budget=0 contradicts {named}: drop one of them")
    for option, other, clash in clashes:
        if clash and getattr(config, option):
            raise ConfigError(f"{option} contradicts {other}: drop one of them")
