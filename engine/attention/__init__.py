"""Attention over KV that is spread across the tiers."""
