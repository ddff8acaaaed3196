{{/* A Service's name begins with a letter, and has 63 characters at most; its longest suffix is -metrics. */}}
{{- define "kvgauge.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-kvgauge" .Release.Name) (contains "kvgauge" .Release.Name) -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = print "kvgauge-" .Release.Name }}{{ end -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 55 | trimAll "-" -}}
{{- end }}

{{- define "kvgauge.labels" -}}
app.kubernetes.io/name: kvgauge
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* An object's name, namespace and labels, from (list ROOT SUFFIX EXTRA_LABELS). */}}
{{- define "kvgauge.metadata" -}}
{{- $root := index . 0 -}}
name: {{ print (include "kvgauge.fullname" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- mergeOverwrite (include "kvgauge.labels" $root | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{/* The rest give the settings that may be left to the chart. A boolean is "true" or empty. */}}
{{- define "kvgauge.hasOurEngineImage" -}}
{{- if and (not .Values.engine.image) (ne .Values.workload.kind "None") }}true{{ end -}}
{{- end }}

{{- define "kvgauge.isDemo" -}}
{{- if not (has "serve-model" .Values.engine.args) }}{{ include "kvgauge.hasOurEngineImage" . }}{{ end -}}
{{- end }}

{{/* With --reuse-values, a release that is older than these values has none of them. */}}
{{- define "kvgauge.hasPersistence" -}}
{{- if (.Values.persistence).enabled }}true{{ end -}}
{{- end }}

{{- define "kvgauge.isNative" -}}
{{- $native := toString .Values.sidecar.native -}}
{{- if or (eq $native "true") (and (eq $native "auto") (semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version)) -}}
true
{{- end -}}
{{- end }}

{{- define "kvgauge.source" -}}
{{- .Values.push.source | default (ternary "engine" "demo" (empty (include "kvgauge.isDemo" .))) -}}
{{- end }}

{{- define "kvgauge.shutdownWait" -}}
{{- if kindIs "string" .Values.sidecar.shutdownWaitSeconds -}}
{{- ternary 60 0 (eq .Values.workload.kind "Job") -}}
{{- else -}}
{{- int64 .Values.sidecar.shutdownWaitSeconds -}}
{{- end -}}
{{- end }}

{{- define "kvgauge.scheme" -}}
{{- ternary "https" "http" .Values.sidecar.webConfig.tls -}}
{{- end }}

{{- define "kvgauge.tag" -}}
{{- .Values.sidecar.image.tag | default .Chart.AppVersion -}}
{{- end }}

{{- define "kvgauge.image" -}}
{{- .Values.sidecar.image.repository }}:{{ include "kvgauge.tag" . }}{{ with .Values.sidecar.image.digest }}@{{ . }}{{ end -}}
{{- end }}

{{/* The memory that this many tracked blocks take, at 200 bytes each. */}}
{{- define "kvgauge.mebibytesOfBlocks" -}}
{{- div (add (mul (int64 .) 200) 1048575) 1048576 -}}
{{- end }}

{{/* Kubernetes expands $(NAME) in arguments and variables, and reads $$ as $. */}}
{{- define "kvgauge.literal" -}}
{{- replace "$" "$$" . -}}
{{- end }}
