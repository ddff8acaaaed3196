{{- if and (include "kvgauge.hasCollector" .) .Values.collector.networkPolicy.enabled }}
{{- $collector := .Values.collector }}
{{- $eventPorts := include "kvgauge.eventPorts" . | fromJsonArray }}
{{- $ownNamespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $itself := dict "namespaceSelector" $ownNamespace "podSelector" (dict "matchLabels" (include "kvgauge.collectorLabels" . | fromYaml)) }}
{{- range include "kvgauge.engineNamespaces" . | fromYamlArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvgauge.metadataAmongEngines" (list $ .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $collector.selector | nindent 6 }}
    {{- if not $collector.withSidecars }}
    matchExpressions:
      - {key: kvgauge, operator: DoesNotExist}
    {{- end }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $eventPorts }}
        - {port: {{ atoi . }}, protocol: TCP}
        {{- end }}
      from: {{- prepend $collector.networkPolicy.eventsFrom $itself | toYaml | nindent 8 }}
    {{- /* By itself, so that it stays open under a network plugin that ignores endPort. */}}
    - ports:
        - {port: {{ toJson $collector.port }}, protocol: TCP}
      {{- if eq $collector.networkPolicy.otherPorts "unchanged" }}
      from: {{- list $itself | toYaml | nindent 8 }}
      {{- else }}
        {{- /* A policy can only allow, and closes what it does not name, so every other port is named. */}}
        {{- $first := 1 }}
        {{- range append $eventPorts "65536" }}
        {{- if gt (atoi .) $first }}
        - {port: {{ $first }}, endPort: {{ sub (atoi .) 1 }}, protocol: TCP}
        {{- end }}
        {{- $first = add1 (atoi .) }}
        {{- end }}
        - {protocol: UDP}
        - {protocol: SCTP}
      {{- end }}
{{- end }}
{{- end }}
