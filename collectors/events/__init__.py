"""KV events of vLLM and SGLang: what their caches hold, and what a larger one would hit."""
