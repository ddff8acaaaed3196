"""The tiers of a KV cache, fastest first. Every other list of tiers is derived from this one."""

from typing import Literal, get_args

Tier = Literal["device", "host", "disk", "remote"]
TIERS: tuple[Tier, ...] = get_args(Tier)
# Attention can read the memory tiers directly. The tiers after them are storage, which is reached only by copying.
MEMORY_TIERS, STORAGE_TIERS = TIERS[:2], TIERS[2:]

# Some servers count hits without saying which tier served them.
HitTier = Literal[Tier, "unknown"]
HIT_TIERS: tuple[HitTier, ...] = get_args(HitTier)
