kvgauge:
  workload: {kind: None}
  upstreams:
    - {name: vllm, url: "http://127.0.0.1:8000/metrics"}
  events: {upstream: vllm}
  podMonitor: {enabled: true}
