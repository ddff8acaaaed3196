# One collector for the vLLM pods of one model, which stay as they are. Install it again, under another name and with
# another selector, for each further model.
workload:
  kind: None

collector:
  enabled: true
  selector: {app: vllm}
  port: 8000
  networkPolicy:
    enabled: true
    # Those of the engines' --kv-events-config.
    eventPort: 5557
    replayPort: 5657
    # A router that subscribes too, such as [{podSelector: {matchLabels: {app: router}}}].
    eventsFrom: []

podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
