# An unchanged vLLM. Its KV events add what its metrics page lacks: resident space, lifetimes and the forecast.
engine:
  image: vllm/vllm-openai:v0.32.0
  command: [vllm, serve]
  args:
    - HuggingFaceTB/SmolLM2-135M-Instruct
    - --port=8000
    - --kv-events-config=$(KV_EVENTS_CONFIG)
  ports:
    - {name: http, containerPort: 8000}
  readinessProbe:
    httpGet: {path: /health, port: http}
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 16Gi, nvidia.com/gpu: 1}

upstreams:
  - {name: vllm, url: "http://127.0.0.1:8000/metrics"}
events: {upstream: vllm, engine: vllm}

podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
