{{- $workload := .Values.workload }}
{{- if eq $workload.kind "Deployment" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvgauge.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if not (kindIs "string" $workload.replicas) }}
  replicas: {{ int $workload.replicas }}
  {{- end }}
  {{- if $workload.strategy }}
  strategy: {{- toYaml $workload.strategy | nindent 4 }}
  {{- else if include "kvgauge.hasPersistence" . }}
  {{- /* A new pod that started beside the old one would find the disk tier's folder locked, and begin an empty one. */}}
  strategy: {type: Recreate}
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
