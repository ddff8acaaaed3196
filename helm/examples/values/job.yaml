# A batch job: five seconds of the demo. When it ends the sidecar waits for one more scrape, and the Job completes.
workload:
  kind: Job
engine:
  args: [demo, --tiny, --duration, 5s]
sidecar:
  # Long enough for Prometheus to find the pod, and then to scrape it.
  shutdownWaitSeconds: 60

podMonitor:
  enabled: true
  # A rate needs two samples.
  endpoint: {interval: 5s}
