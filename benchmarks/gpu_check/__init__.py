"""The steps of ``make gpu-check``, which docs/gpu-check.md describes."""
