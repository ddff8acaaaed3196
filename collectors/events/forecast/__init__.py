"""The forecast for a larger cache, from a tracker's returning blocks and the page's hits."""
