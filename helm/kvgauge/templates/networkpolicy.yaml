{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvgauge.metadata" (list . "" dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvgauge.podLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: {{ int .Values.sidecar.port }}, protocol: TCP}
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .Values.engine.ports }}
    - ports:
        {{- range . }}
        - {port: {{ int .containerPort }}, protocol: {{ .protocol | default "TCP" }}}
        {{- end }}
      {{- with $.Values.networkPolicy.engineFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- /* A rule without peers would admit anyone. */}}
    {{- if and .Values.events.upstream .Values.events.shared .Values.networkPolicy.eventsFrom }}
    - ports:
        {{- range until (int (.Values.events.ranks | default 1)) }}
        - {port: {{ add $.Values.events.port . }}, protocol: TCP}
        {{- if $.Values.events.sharedReplay }}
        - {port: {{ add $.Values.events.replayPort . }}, protocol: TCP}
        {{- end }}
        {{- end }}
      from: {{- toYaml .Values.networkPolicy.eventsFrom | nindent 8 }}
    {{- end }}
{{- end }}
