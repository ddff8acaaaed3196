"""Small helpers that the other packages share. Nothing here knows about reports or metrics."""
