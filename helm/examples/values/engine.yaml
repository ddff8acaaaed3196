# kvgauge's own engine, which pushes its reports: the demo on a real model, which it downloads at each start.
# For a server of yours that uses CacheEngine and Reporter, set engine.image, its arguments and engine.ports.
engine:
  args: [demo, --model, HuggingFaceTB/SmolLM2-135M-Instruct, --duration, "0"]
  env:
    - {name: HF_HOME, value: /models}
  volumeMounts:
    - {name: models, mountPath: /models}
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 4Gi}
pod:
  volumes:
    - {name: models, emptyDir: {}}

podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
networkPolicy: {enabled: true}
