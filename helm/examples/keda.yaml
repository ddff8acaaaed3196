# Scales the Deployment of values/vllm.yaml, installed as the release vllm in the namespace inference, so that
# running requests hold 70% of the cache. It needs KEDA 2.18 or newer.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm-kvgauge
  namespace: inference
spec:
  scaleTargetRef:
    name: vllm-kvgauge
  # Never 0: with no pod there is no figure to scale back up on.
  minReplicaCount: 1
  maxReplicaCount: 8
  # While nobody reports, keep the pods that there are.
  fallback:
    failureThreshold: 3
    replicas: 1
    behavior: currentReplicasIfHigher
  triggers:
    - type: prometheus
      # The mean of the pods that report. A sum divided by the replicas would count a silent pod as empty.
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: avg(kvcache_tier_pinned_ratio{namespace="inference", pod=~"vllm-kvgauge-.+", tier="device"})
        threshold: "0.7"
        # By default KEDA reads an empty result as 0, and would scale in a fleet that has merely gone silent.
        ignoreNullValues: "false"
