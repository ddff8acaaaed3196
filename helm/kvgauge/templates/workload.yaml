{{- $workload := .Values.workload }}
{{- if eq $workload.kind "Deployment" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvgauge.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if not (kindIs "string" $workload.replicas) }}
  replicas: {{ int $workload.replicas }}
  {{- end }}
  {{- with $workload.strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "kvgauge.podLabels" . | nindent 6 }}
  template: {{- include "kvgauge.podTemplate" . | nindent 4 }}
{{- else if eq $workload.kind "Job" }}
apiVersion: batch/v1
kind: Job
metadata: {{- include "kvgauge.metadata" (list . "" dict) | nindent 2 }}
spec:
  backoffLimit: {{ int $workload.backoffLimit }}
  template: {{- include "kvgauge.podTemplate" . | nindent 4 }}
{{- end }}
