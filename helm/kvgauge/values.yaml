# The name of the chart's objects. Empty: the release's name, with kvgauge added unless it says so already.
fullnameOverride: ""

workload:
  # Deployment, Job, or None where the pods are your own and only the collector or the monitoring is wanted.
  kind: Deployment
  # Of a Deployment. auto leaves the field out: it starts at 1, and an autoscaler's count survives an upgrade.
  replicas: auto
  # Of a Deployment. A rolling update needs a spare GPU; {type: Recreate} does not. Empty: Recreate with persistence.
  strategy: {}
  # Of a Job.
  backoffLimit: 0

pod:
  labels: {}
  annotations: {}
  imagePullSecrets: []
  serviceAccountName: ""
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  # The engine's time to stop. The sidecar's shutdownWaitSeconds is added to it.
  terminationGracePeriodSeconds: 30
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    # Without this, every start would walk a volume of model weights.
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}

# The inference container. It gets empty, writable folders at /tmp, /dev/shm and its HOME, /home/engine.
engine:
  # Empty: the image kvgauge-engine beside the sidecar's, which runs the demo unless args name another command.
  image: ""
  imagePullPolicy: IfNotPresent
  command: []
  args: []
  env: []
  envFrom: []
  # A Deployment with ports gets a Service for them.
  ports: []
  volumeMounts: []
  resources: {}
  startupProbe: {}
  readinessProbe: {}
  livenessProbe: {}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

# A volume at /data in the inference container, which outlives the pod. It is for one replica.
persistence:
  enabled: false
  size: 20Gi
  # Empty: the cluster's default class.
  storageClassName: ""
  # ReadWriteOncePod is safer where the volume's driver has it: two pods on one node can share a ReadWriteOnce volume.
  accessMode: ReadWriteOnce
  # A claim of your own, in place of the three values above. Unlike the chart's, it survives helm uninstall.
  existingClaim: ""

sidecar:
  image:
    repository: kvgauge
    # Empty: the chart's appVersion.
    tag: ""
    digest: ""
    pullPolicy: IfNotPresent
  # true: an init container that keeps running. false: a plain container. auto: true from Kubernetes 1.29.
  native: auto
  port: 19840
  # On SIGTERM, how long to wait for one more scrape. auto: 60 in a Job, else 0.
  shutdownWaitSeconds: auto
  webConfig:
    # A Secret with the file of --web.config.file as web.yml, and beside it the files that it names.
    secretName: ""
    # Whether that file turns TLS on. Probes and monitors then use HTTPS.
    tls: false
  # More flags of `kvgauge serve`, such as --no-collector.layers.
  extraArgs: []
  # Variables, such as those that have NVIDIA's runtime show the sidecar the node's GPUs.
  env: []
  # Laid over requests of 20m and 64Mi and a memory limit of 256Mi. Events add 200 bytes a block to the request,
  # and raise the limit to 64Mi above it.
  # If you set one size past the other, set both.
  resources: {}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}

# Reports from an engine that uses kvgauge's Reporter. The port listens on loopback, so it stays inside the pod.
push:
  port: 19841
  # The engine's KVGAUGE_SOURCE. Empty: demo for the demo, else engine.
  source: ""
  # Sources that read down until they report. auto: the source above, unless there are upstreams.
  expect: auto

# Upstreams: servers such as vLLM, whose own metrics page the sidecar reads. The name becomes the label source.
upstreams: []
#  - name: vllm
#    url: http://127.0.0.1:8000/metrics
#    tokenSecret: {name: my-secret, key: token}
#    caSecret: {name: my-secret, key: ca.crt}

# KV events of one upstream. Give the upstream the argument --kv-events-config=$(KV_EVENTS_CONFIG).
events:
  # The upstream's name. Empty: no events.
  upstream: ""
  # vllm or sglang.
  engine: vllm
  # Each data-parallel rank uses these plus its rank.
  port: 5557
  replayPort: 5657
  # false: the events stay on loopback, and the sidecar is their only subscriber. true: the engine offers them on the
  # pod's address, so that a cache-aware router can subscribe too. They contain prompts: see networkPolicy.eventsFrom.
  shared: false
  # With shared: the replay socket too, so that a collector that starts late can catch up.
  sharedReplay: false
  # The number of data-parallel ranks, for the ports that networkPolicy opens when the events are shared.
  ranks: 1
  # Past this many blocks, the sidecar tracks a sample of them. The default serves a cache of any size.
  maxBlocks: 1000000

# One Deployment that follows many engines' pods from outside, and compares their caches. Install a release for each
# model. It uses the sidecar's image, port, webConfig and securityContext, and the pod's imagePullSecrets and
# securityContext.
collector:
  enabled: false
  # The labels of the engines' pods, such as {app: vllm}. No pod may match the selectors of two collectors.
  selector: {}
  # Where those pods are. Empty: the release's namespace.
  namespaces: []
  # The port of their metrics page, as a number or a name.
  port: 8000
  # Fingerprint the token ids in KV events, to find prompts that change early. No token id is kept.
  inspectTokens: false
  # For all engines together. Past this many blocks, the collector tracks a sample of them.
  maxBlocks: 1000000
  # false: pods that have a sidecar, and so the label kvgauge, are left to it. true: the collector follows them too, and
  # its monitor keeps only the causes of misses, for every pod. Either way nothing is counted twice.
  withSidecars: false
  # More flags of `kvgauge serve`.
  extraArgs: []
  # Laid over requests of 250m and 128Mi and a memory limit of 320Mi. Both sizes grow by 200 bytes a block.
  resources: {}
  pod:
    labels: {}
    annotations: {}
    priorityClassName: ""
    nodeSelector: {}
    tolerations: []
    affinity: {}
  # A policy on the engines' pods. Their KV events contain prompts, and it lets only the collector subscribe.
  networkPolicy:
    enabled: false
    # Each data-parallel rank uses these plus its rank. The ports of any further rank are not protected.
    eventPort: 5557
    replayPort: 5657
    ranks: 1
    # NetworkPolicy peers that may subscribe too, such as a cache-aware router.
    eventsFrom: []
    # open: every other port is open to anyone, as it is in a pod without a policy. Policies add up, so this also opens
    # what yours close. unchanged: for pods that a policy restricts already. Only the collector is let in besides.
    otherPorts: open

# Three ways to be scraped; take one, for sidecars and collector alike. The annotations are prometheus.io/scrape and its kin.
scrapeAnnotations:
  enabled: false
podMonitor:
  enabled: false
  # What your Prometheus selects monitors by; for kube-prometheus-stack, release: ITS_RELEASE.
  labels: {}
  # Fields for the monitor's endpoint, such as tlsConfig, basicAuth and metricRelabelings.
  endpoint:
    interval: 15s
serviceMonitor:
  enabled: false
  labels: {}
  endpoint:
    interval: 15s

# Rules and dashboards cover every sidecar that Prometheus scrapes, so turn them on in one release only.
prometheusRule:
  enabled: false
  # What your Prometheus selects rules by.
  labels: {}
  # Names of alerts to leave out.
  disabledAlerts: []
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# Closes every port of the pod but the sidecar's, engine.ports, and those of shared events.
networkPolicy:
  enabled: false
  # NetworkPolicy peers. Empty: anyone.
  metricsFrom: []
  engineFrom: []
  # Who may subscribe to shared events. They contain prompts, so this may not be empty.
  eventsFrom: []
