"""Hit rate against capacity: pure algorithms."""

from .stack import LruStack

__all__ = ["LruStack"]
