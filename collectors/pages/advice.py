"""What to tell a user about a valid metrics page that has nothing about a KV cache."""

import re
from collections.abc import Collection

# The first entry whose prefix starts a name on the page is used, so a program stands before those that it embeds.
_BY_PREFIX: dict[tuple[str, ...], str] = {
    ("kvgauge_", "kvcache_"): "it is a kvgauge sidecar's own page; give the engine's URL",
    ("sgl_router_", "smg_"): "it is an SGLang router's own page; its workers' are at /engine_metrics on its API port",
    ("dynamo_frontend_",): "it is a Dynamo frontend's page; read each worker, on its DYN_SYSTEM_PORT",
    ("kvbm_",): "it is the page of Dynamo's KVBM, which has no usage and counts no lookups; read the worker's own page",
    ("dynamo_",): "it is a Dynamo component's page without a cache's figures; read a worker that has loaded its model",
    ("tgi_",): "it is Text Generation Inference's page, and that server exports nothing about its KV cache",
    ("nv_inference_", "nv_gpu_"): (
        "it is Triton's page without a KV cache's figures; they come from its TensorRT-LLM backend after the first "
        "request, or from its vLLM backend with REPORT_CUSTOM_METRICS"
    ),
    ("ray_",): (
        "it is a Ray node's page without vLLM's metrics; set log_engine_metrics in the LLMConfig, and read a node "
        "that runs a replica"
    ),
    ("llamaswap_", "llama_swap_"): "it is llama-swap's own page; a model's is at /upstream/MODEL/metrics",
    ("ollama_",): "it is an Ollama exporter's page, and Ollama exports nothing about its KV cache",
    ("litellm_", "inference_pool_", "inference_extension_", "llm_d_", "envoy_"): (
        "it is a gateway's own page; read the engines behind it"
    ),
    ("DCGM_",): "it is DCGM's page, which has the GPUs' figures and not a cache's; give the engine's URL",
    ("otelcol_",): "it is an OpenTelemetry collector's own page; read the port of its prometheus exporter",
    ("prometheus_tsdb_",): "it is Prometheus's own page; the engines' series are at /federate?match[]=SELECTOR",
    ("python_gc_", "python_info"): (
        "it is a Python server's page without an engine's metrics; vLLM has none under --disable-log-stats"
    ),
}


def advice_on(names: Collection[str], backends: Collection[str]) -> str:
    if prefixed := min((name for name in names if re.search("_(vllm|sglang|trtllm)_", name)), default=None):
        return f"its names have a prefix, as in {prefixed[:64]}; take out the namespace that a collector adds"
    for prefixes, advice in _BY_PREFIX.items():
        if any(name.startswith(prefixes) for name in names):
            return advice
    return f"it has no metric of {', '.join(sorted(set(backends)))}; check the port and the path"
