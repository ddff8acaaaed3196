# kvgauge's own engine behind an OpenAI-compatible API, with its disk tier and its model on a persistent volume.
# It runs on the CPU. For a GPU, add -f helm/examples/engine-gpu.yaml after this file.
engine:
  args:
    - serve-model
    - HuggingFaceTB/SmolLM2-135M-Instruct
    - --host=0.0.0.0
    - --port=8000
    - --device-budget=1GiB
    - --disk-budget=10GiB
    - --disk-path=/data/kv
  env:
    - {name: HF_HOME, value: /data/models}
  ports:
    - {name: http, containerPort: 8000}
  # Half an hour to download and load the model.
  startupProbe:
    httpGet: {path: /health, port: http}
    periodSeconds: 5
    timeoutSeconds: 5
    failureThreshold: 360
  readinessProbe:
    httpGet: {path: /health, port: http}
    timeoutSeconds: 5
  livenessProbe:
    httpGet: {path: /health, port: http}
    timeoutSeconds: 5
    failureThreshold: 6
  resources:
    requests: {cpu: "1", memory: 3Gi}
    limits: {memory: 4Gi}
persistence: {enabled: true, size: 20Gi}
pod:
  # Requests have 20 seconds to finish. The rest is for writing the blocks in memory to the disk.
  terminationGracePeriodSeconds: 90
sidecar:
  # Longer than the scrape interval, so that Prometheus gets the engine's final report.
  shutdownWaitSeconds: 20

podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
# The API has no password. Name its clients in engineFrom; while that is empty, any pod may use it.
networkPolicy: {enabled: true, engineFrom: []}
