"""Which prefix cache SGLang runs, from the flags in ``/server_info`` and the cache's marks on the page."""

import re
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType


class ServerInfo(Struct):
    """The fields of ``/server_info`` that we decode. Old releases send every argument, API keys included."""

    version: str | None = None
    disable_radix_cache: bool | None = None
    enable_hierarchical_cache: bool | None = None
    enable_lmcache: bool | None = None
    enable_flexkv: bool | None = None
    enable_lora: bool | None = None
    radix_cache_backend: str | None = None
    radix_eviction_policy: str | None = None
    chunked_prefill_size: int | UnsetType | None = UNSET  # To SGLang, null means no chunks.
    hicache_host_memory_mode: str | None = None
    # These two are decoded later, so that a new form of either does not cost the fields above.
    kv_events: object = UNSET
    kv_events_config: object = None


class ChosenCache(NamedTuple):
    """The backend if it is known, whether prefixes are not reused, and a warning for each flag that has no effect."""

    backend: str | None
    is_off: bool
    warnings: list[str]


def chosen_cache(info: ServerInfo, cache_class: str, sliding: bool) -> ChosenCache:
    """The cache that SGLang makes of its flags, of which one may silently override another.

    ``cache_class`` is the ``cache_type`` label, which the page has only after its first eviction. It is the only sign
    of the C++ tree, which an environment variable selects.
    """
    named = info.radix_cache_backend
    cpp = "_cpp" if "cpp" in f"{cache_class} {named}".lower() else ""
    release = tuple(int(number) for number in re.findall(r"\d{1,9}", info.version or "")[:3])
    lmcache = info.enable_lmcache or cache_class.startswith("LMC")
    lmcache_first = release >= (0, 5, 21) or cache_class.startswith("LMC")

    # In SGLang's own order: the first that applies wins.
    choices: list[tuple[object, str, str | None]] = [
        (named and not cpp, "--radix-cache-backend", "lmcache" if "lmcache" in str(named).lower() else None),
        (info.disable_radix_cache, "--disable-radix-cache", _backend_without_reuse(info, sliding)),
        (info.enable_hierarchical_cache, "--enable-hierarchical-cache", f"hierarchical{cpp}"),
        (cpp, "the C++ radix tree", "radix_cpp"),
        (sliding and not (lmcache and lmcache_first), "the model's sliding window", "swa_radix"),
        (lmcache, "--enable-lmcache", "lmcache"),
        (info.enable_flexkv, "--enable-flexkv", None),
        (info.enable_lora, "--enable-lora", "lora"),
        (info.disable_radix_cache is False, "the default", "radix"),
    ]
    applying = [(cause, backend) for applies, cause, backend in choices if applies]
    if not applying:
        return ChosenCache(None, False, [])
    (winner, backend), *others = applying
    exclusive = ("--disable-radix-cache", "--enable-hierarchical-cache", "--enable-lmcache")
    overridden = [cause for cause, _ in others if cause in exclusive]
    warnings = [f"{cause} has no effect: {winner} overrides it." for cause in overridden]
    return ChosenCache(backend, winner == "--disable-radix-cache", warnings)


def _backend_without_reuse(info: ServerInfo, sliding: bool) -> str | None:
    if (chunk_tokens := info.chunked_prefill_size) is UNSET:
        return None
    if chunk_tokens is None or chunk_tokens <= 0:
        return "none"
    return "swa_chunk" if sliding else "chunk"
