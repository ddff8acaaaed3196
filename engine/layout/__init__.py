"""The shape of a model's KV cache."""
