"""All that knows transformers' and peft's API."""
