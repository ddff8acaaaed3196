{{- if and (eq .Values.workload.kind "Deployment") .Values.engine.ports }}
apiVersion: v1
kind: Service
metadata: {{- include "kvgauge.metadata" (list . "" dict) | nindent 2 }}
spec:
  selector: {{- include "kvgauge.podLabels" . | nindent 4 }}
  ports:
    {{- range .Values.engine.ports }}
    - {name: {{ quote .name }}, port: {{ int .containerPort }}, protocol: {{ .protocol | default "TCP" }}}
    {{- end }}
{{- end }}
