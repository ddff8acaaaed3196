"""The engine's connection to transformers and peft. No other folder depends on their internals."""
