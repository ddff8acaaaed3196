"""The places that hold KV bytes: device memory, host memory and disk."""
