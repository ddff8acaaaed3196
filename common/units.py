"""Parsing and printing sizes and durations as people write them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE | re.ASCII)
_SHARE = re.compile(r"(\d+(?:\.\d+)?)\s*%", re.ASCII)
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h)\s*", re.ASCII)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def parse_size(size: int | str) -> int:
    """Bytes in ``512MiB``, ``2GB``, ``2Gi`` or a plain number of bytes."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None or (match[2] is None and Decimal(match[1]) % 1):
        raise ValueError(f"{size!r} is not a size: write it like 512MiB, 2GB, 2Gi or a whole number of bytes")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_budget(budget: int | str) -> int | str:
    """A size in bytes, or a share of what is free, which stays text such as ``50%``."""
    if "%" not in str(budget):
        return parse_size(budget)
    match = _SHARE.fullmatch(str(budget).strip())
    if match is None or not 0 < float(match[1]) <= 100:
        raise ValueError(f"{budget!r} is not a share: write it like 50%, above 0% and up to 100%")
    return f"{match[1]}%"


def format_size(size: float) -> str:
    """``size`` in binary units, for a person to read."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"


def parse_duration(duration: str) -> float:
    """Seconds in ``500ms``, ``30s``, ``5m``, ``1h30m`` or a plain number of seconds."""
    text = duration.strip()
    if re.fullmatch(r"\d+(\.\d+)?", text, re.ASCII):
        return float(text)
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f"{duration!r} is not a duration: write it like 500ms, 30s or 5m")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
