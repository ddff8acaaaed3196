{{/*
The templates that other charts include, each with the context .Subcharts.kvgauge:
kvgauge.sidecar, kvgauge.volumes, kvgauge.engineEnv, kvgauge.podLabels and kvgauge.podAnnotations.
*/}}

{{/* A list of one container: for initContainers, or for containers where sidecar.native is false. */}}
{{- define "kvgauge.sidecar" -}}
{{- $sidecar := .Values.sidecar -}}
{{- $scheme := include "kvgauge.scheme" . | upper -}}
- name: kvgauge
  image: {{ include "kvgauge.image" . | quote }}
  imagePullPolicy: {{ $sidecar.image.pullPolicy }}
  {{- if include "kvgauge.isNative" . }}
  restartPolicy: Always
  {{- end }}
  args: {{- include "kvgauge.args" . | nindent 4 }}
  {{- with $sidecar.env }}
  env: {{- toYaml . | nindent 4 }}
  {{- end }}
  ports:
    - name: kvgauge
      containerPort: {{ int $sidecar.port }}
  {{- /* No readiness probe: one that failed would take the engine out of its Service. */}}
  livenessProbe:
    httpGet: {path: /-/healthy, port: {{ int $sidecar.port }}, scheme: {{ $scheme }}}
    periodSeconds: 20
    timeoutSeconds: 5
    failureThreshold: 6
  {{- /* This holds the engine back, so it is only for work that could be over before the sidecar listens. */}}
  {{- if ne (include "kvgauge.shutdownWait" .) "0" }}
  startupProbe:
    httpGet: {path: /-/ready, port: {{ int $sidecar.port }}, scheme: {{ $scheme }}}
    periodSeconds: 1
    timeoutSeconds: 5
    failureThreshold: 120
  {{- end }}
  resources: {{- include "kvgauge.resources" . | nindent 4 }}
  securityContext: {{- toYaml $sidecar.securityContext | nindent 4 }}
  {{- with include "kvgauge.volumes" . | fromYamlArray }}
  volumeMounts:
    {{- range . }}
    - {name: {{ .name }}, mountPath: /etc/kvgauge/{{ trimPrefix "kvgauge-" .name }}, readOnly: true}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "kvgauge.args" -}}
{{- $values := .Values -}}
- serve
- --web.listen-address=:{{ int $values.sidecar.port }}
{{- if $values.sidecar.webConfig.secretName }}
- --web.config.file=/etc/kvgauge/web/web.yml
{{- end }}
{{- if ne (include "kvgauge.shutdownWait" .) "0" }}
- --web.shutdown-wait={{ include "kvgauge.shutdownWait" . }}s
{{- end }}
- --push.listen-address=127.0.0.1:{{ int $values.push.port }}
{{- $expected := $values.push.expect }}
{{- if kindIs "string" $expected }}
{{- $expected = ternary (list (include "kvgauge.source" .)) list (empty $values.upstreams) }}
{{- end }}
{{- range $expected }}
- {{ print "--push.expect=" (include "kvgauge.literal" .) | toJson }}
{{- end }}
{{- range $index, $upstream := $values.upstreams }}
{{- $name := include "kvgauge.literal" .name }}
- {{ printf "--upstream=%s=%s" $name (include "kvgauge.literal" .url) | toJson }}
{{- range $file := list "token" "ca" }}
{{- if get $upstream (print $file "Secret") }}
- {{ printf "--upstream.%s-file=%s=/etc/kvgauge/%s-%d/%s" $file $name $file $index $file | toJson }}
{{- end }}
{{- end }}
{{- end }}
{{- with $values.events.upstream }}
{{- $name := include "kvgauge.literal" . }}
- {{ printf "--events%s=%s=tcp://127.0.0.1:%d" (ternary ".bind" "" (empty $values.events.shared)) $name (int $values.events.port) | toJson }}
- {{ printf "--events.replay=%s=tcp://127.0.0.1:%d" $name (int $values.events.replayPort) | toJson }}
- --events.max-blocks={{ int64 $values.events.maxBlocks }}
{{- end }}
{{- range $values.sidecar.extraArgs }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The request grows with the limit, since a pod that uses more than it requests is the first to be evicted. */}}
{{- define "kvgauge.resources" -}}
{{- $blocks := ternary 0 (int64 .Values.events.maxBlocks) (empty .Values.events.upstream) -}}
{{- $events := int (include "kvgauge.mebibytesOfBlocks" $blocks) -}}
{{- $requests := dict "cpu" "20m" "memory" (printf "%dMi" (add 64 $events)) -}}
{{- $limits := dict "memory" (printf "%dMi" (max 256 (add 128 $events))) -}}
{{- mergeOverwrite (dict "requests" $requests "limits" $limits) .Values.sidecar.resources | toYaml -}}
{{- end }}

{{/* A list of the volumes that the sidecar mounts. It may be empty. */}}
{{- define "kvgauge.volumes" -}}
{{- with .Values.sidecar.webConfig.secretName }}
- name: kvgauge-web
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- range $index, $upstream := .Values.upstreams }}
{{- range $file := list "token" "ca" }}
{{- with get $upstream (print $file "Secret") }}
- name: kvgauge-{{ $file }}-{{ $index }}
  secret:
    secretName: {{ quote .name }}
    items: [{key: {{ quote .key }}, path: {{ $file }}}]
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* A list of variables for the engine's container. */}}
{{- define "kvgauge.engineEnv" -}}
- name: KVGAUGE_PUSH_URL
  value: http://127.0.0.1:{{ int .Values.push.port }}
- name: KVGAUGE_SOURCE
  value: {{ include "kvgauge.source" . | include "kvgauge.literal" | toJson }}
{{- with .Values.events }}
{{- if .upstream }}
{{- /* Events carry prompts. Given a wildcard address the engine binds, and offers them to the whole cluster; given
loopback it connects, and the sidecar binds. */}}
{{- $config := dict "publisher" "zmq" "endpoint" (printf "tcp://%s:%d" (ternary "127.0.0.1" "*" (empty .shared)) (int .port)) }}
{{- $_ := set $config "replay_endpoint" (printf "tcp://%s:%d" (ternary "127.0.0.1" "*" (empty .sharedReplay)) (int .replayPort)) }}
{{- if eq .engine "vllm" }}{{ $_ := set $config "enable_kv_cache_events" true }}{{ end }}
- name: KV_EVENTS_CONFIG
  value: {{ toJson $config | toJson }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the monitors and the NetworkPolicy select. It is not a standard label, so it clashes with none of yours. */}}
{{- define "kvgauge.podLabels" -}}
kvgauge: {{ include "kvgauge.fullname" . | quote }}
{{- end }}

{{/* A map of annotations. It may be empty. */}}
{{- define "kvgauge.podAnnotations" -}}
{{- if .Values.scrapeAnnotations.enabled -}}
prometheus.io/scrape: "true"
prometheus.io/port: "{{ int .Values.sidecar.port }}"
prometheus.io/scheme: {{ include "kvgauge.scheme" . }}
{{- end -}}
{{- end }}
