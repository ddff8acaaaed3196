# An unchanged SGLang. Without --enable-metrics it has no metrics page.
engine:
  image: lmsysorg/sglang:v1.0.1
  command: [python3, -m, sglang.launch_server]
  args:
    - --model-path=HuggingFaceTB/SmolLM2-135M-Instruct
    - --host=0.0.0.0
    - --port=30000
    - --enable-metrics
    - --kv-events-config=$(KV_EVENTS_CONFIG)
  ports:
    - {name: http, containerPort: 30000}
  # Not /health, which generates a token. That counts as a miss, so an idle pod would show a hit ratio of 0%.
  readinessProbe:
    httpGet: {path: /ready, port: http}
    timeoutSeconds: 10
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 16Gi, nvidia.com/gpu: 1}

upstreams:
  - {name: sglang, url: "http://127.0.0.1:30000/metrics"}
# With SGLang's usual page size a block is one token, so the sidecar samples them. That needs no setting.
events: {upstream: sglang, engine: sglang}

serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
