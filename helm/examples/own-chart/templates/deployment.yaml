{{- $kvgauge := .Subcharts.kvgauge }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {app: {{ quote .Release.Name }}}
  template:
    metadata:
      labels:
        app: {{ quote .Release.Name }}
        {{- include "kvgauge.podLabels" $kvgauge | nindent 8 }}
      annotations:
        {{- include "kvgauge.podAnnotations" $kvgauge | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      initContainers:
        {{- include "kvgauge.sidecar" $kvgauge | nindent 8 }}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --kv-events-config=$(KV_EVENTS_CONFIG)]
          env:
            - {name: HOME, value: /tmp}
            - {name: USER, value: vllm}
            {{- include "kvgauge.engineEnv" $kvgauge | nindent 12 }}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumes:
        {{- include "kvgauge.volumes" $kvgauge | nindent 8 }}
