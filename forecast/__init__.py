"""Hit rate against capacity: pure algorithms."""
