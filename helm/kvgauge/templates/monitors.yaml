{{/* From (list ROOT MONITOR). The job's name is fixed so that the alerts know a sidecar that has never answered. */}}
{{- define "kvgauge.endpoint" -}}
{{- $given := (last .).endpoint -}}
{{- $job := dict "action" "replace" "targetLabel" "job" "replacement" "kvgauge" -}}
{{- $endpoint := dict "port" "kvgauge" "scheme" (include "kvgauge.scheme" (first .)) -}}
{{- $relabelings := dict "relabelings" (prepend ($given.relabelings | default list) $job) -}}
{{- mergeOverwrite $endpoint (deepCopy $given) $relabelings | list | toYaml -}}
{{- end }}

{{- $scraped := list (dict "suffix" "" "service" "-metrics" "labels" "kvgauge.podLabels" "endpoint" "kvgauge.endpoint") }}
{{- if include "kvgauge.hasCollector" . }}
{{- $suffix := include "kvgauge.collectorSuffix" . }}
{{- $scraped = append $scraped (dict "suffix" $suffix "service" $suffix "labels" "kvgauge.collectorLabels" "endpoint" "kvgauge.collectorEndpoint") }}
{{- end }}

{{- range $scraped }}
{{- $labels := include .labels $ }}
{{- if $.Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvgauge.metadata" (list $ .suffix $.Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  podMetricsEndpoints: {{- include .endpoint (list $ $.Values.podMonitor) | nindent 4 }}
{{- end }}

{{- if $.Values.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvgauge.metadata" (list $ .service (fromYaml $labels)) | nindent 2 }}
spec:
  clusterIP: None
  # A pod whose engine is loading or down is the one that most needs scraping.
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    # By number: older clusters do not look for a port's name among init containers.
    - {name: kvgauge, port: {{ int $.Values.sidecar.port }}, targetPort: {{ int $.Values.sidecar.port }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "kvgauge.metadata" (list $ .suffix $.Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints: {{- include .endpoint (list $ $.Values.serviceMonitor) | nindent 4 }}
{{- end }}
{{- end }}
