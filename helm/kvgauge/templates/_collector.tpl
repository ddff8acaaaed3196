{{/* "true" or empty. The values of an older release, under --reuse-values, have no collector at all. */}}
{{- define "kvgauge.hasCollector" -}}
{{- if (.Values.collector).enabled }}true{{ end -}}
{{- end }}

{{/* What ends the names of the collector's objects. A Service's name has 63 characters at most. */}}
{{- define "kvgauge.collectorSuffix" -}}
{{- ternary "-collector" "-coll" (le (len (include "kvgauge.fullname" .)) 53) -}}
{{- end }}

{{/* Not the sidecars' label, or their monitor and their NetworkPolicy would select the collector too. */}}
{{- define "kvgauge.collectorLabels" -}}
kvgauge-collector: {{ include "kvgauge.fullname" . | quote }}
{{- end }}

{{/* A list of the namespaces whose pods the collector follows. */}}
{{- define "kvgauge.engineNamespaces" -}}
{{- .Values.collector.namespaces | default (list .Release.Namespace) | toYaml -}}
{{- end }}

{{/*
The metadata of an object among the engines, from (list ROOT NAMESPACE). Releases of one name in two namespaces
may both have objects there, so the name has the release's namespace.
*/}}
{{- define "kvgauge.metadataAmongEngines" -}}
{{- $root := first . -}}
name: {{ printf "%s-collector.%s" (include "kvgauge.fullname" $root) $root.Release.Namespace | quote }}
namespace: {{ last . | quote }}
labels: {{- include "kvgauge.labels" $root | nindent 2 }}
{{- end }}

{{/* The pods that the collector follows, as kubectl writes it. The label kvgauge marks a pod with a sidecar. */}}
{{- define "kvgauge.engineSelector" -}}
{{- $terms := list -}}
{{- range $label, $value := .Values.collector.selector }}{{ $terms = append $terms (printf "%s=%s" $label $value) }}{{ end -}}
{{- if not .Values.collector.withSidecars }}{{ $terms = append $terms "!kvgauge" }}{{ end -}}
{{- join "," $terms -}}
{{- end }}

{{/* A sorted list of every rank's live and replay ports. Each has five digits, so that text sorts as numbers do. */}}
{{- define "kvgauge.eventPorts" -}}
{{- $policy := .Values.collector.networkPolicy -}}
{{- $ports := list -}}
{{- range until (int $policy.ranks) -}}
{{- $ports = concat $ports (list (printf "%05d" (add $policy.eventPort .)) (printf "%05d" (add $policy.replayPort .))) -}}
{{- end -}}
{{- $ports | uniq | sortAlpha | toJson -}}
{{- end }}

{{/* The fields that a monitor's endpoint needs for the collector, from (list ROOT MONITOR). The result is a list. */}}
{{- define "kvgauge.collectorEndpoint" -}}
{{- $endpoint := include "kvgauge.endpoint" . | fromYamlArray | first -}}
{{- /* A source is named NAMESPACE/POD. With its engine's namespace and pod, a series is where a sidecar's would be. */ -}}
{{- $ours := list
  (dict "action" "replace" "sourceLabels" (list "source") "regex" "([^/]+)/[^/]+" "targetLabel" "namespace" "replacement" "$1")
  (dict "action" "replace" "sourceLabels" (list "source") "regex" "[^/]+/([^/]+)" "targetLabel" "pod" "replacement" "$1") -}}
{{- if (first .).Values.collector.withSidecars -}}
{{- /* The sidecars give every other figure. For these, the Misses dashboard prefers the series with via="collector". */ -}}
{{- $kept := "(kvgauge_.+|kvcache_miss_.+|kvcache_changed_prefix_.+|kvcache_duplicate_blocks);.*|kvcache_signal_absent;miss_causes" -}}
{{- $ours = prepend $ours (dict "action" "keep" "sourceLabels" (list "__name__" "signal") "regex" $kept) -}}
{{- end -}}
{{- $_ := set $endpoint "metricRelabelings" (concat $ours ($endpoint.metricRelabelings | default list)) -}}
{{- $_ := set $endpoint "relabelings" (append $endpoint.relabelings (dict "action" "replace" "targetLabel" "via" "replacement" "collector")) -}}
{{- $_ := set $endpoint "honorLabels" true -}}
{{- list $endpoint | toYaml -}}
{{- end }}
