# No pod: the monitor, alerts and dashboards for Deployments that were given ../patch.yaml.
fullnameOverride: kvgauge
workload:
  kind: None

podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboards: {enabled: true}
