"""Addressing a report's values by path, such as ``tiers.*.capacity_bytes``."""

from typing import Any

Path = tuple[str, ...]


def split(path: str) -> Path:
    return tuple(path.split("."))


def find(part: Any, path: Path) -> list[tuple[str, Any]]:
    """The reported values at ``path``, each with the key that its ``*`` stood for (empty without one)."""
    for position, step in enumerate(path):
        if part is None:
            return []
        if step == "*":
            rest = path[position + 1 :]
            return [(key, value) for key, child in part.items() for _, value in find(child, rest)]
        part = getattr(part, step)
    return [] if part is None else [("", part)]
