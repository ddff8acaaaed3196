{{- if .Values.prometheusRule.enabled }}
{{- $disabled := .Values.prometheusRule.disabledAlerts }}
{{- $alerts := list }}
{{- $groups := list }}
{{- range (.Files.Get "files/prometheus/rules.yml" | fromYaml).groups }}
{{- $kept := list }}
{{- range .rules }}
{{- $alerts = append $alerts (get . "alert") }}
{{- if not (has (get . "alert") $disabled) }}{{ $kept = append $kept . }}{{ end }}
{{- end }}
{{- if $kept }}{{ $groups = append $groups (set . "rules" $kept) }}{{ end }}
{{- end }}
{{- range $disabled }}
{{- if not (has . $alerts) }}
{{- fail (printf "prometheusRule.disabledAlerts names %q, but the alerts are %s" . (join ", " (compact $alerts))) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvgauge.metadata" (list . "" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
