{{- define "kvgauge.podTemplate" -}}
{{- $pod := .Values.pod -}}
{{- $labels := merge (include "kvgauge.podLabels" . | fromYaml) $pod.labels (include "kvgauge.labels" . | fromYaml) -}}
{{- $annotations := dict "kubectl.kubernetes.io/default-container" "engine" -}}
{{- $annotations = mergeOverwrite $annotations (include "kvgauge.podAnnotations" . | fromYaml) $pod.annotations -}}
metadata:
  labels: {{- toYaml $labels | nindent 4 }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  automountServiceAccountToken: false
  {{- /* A Service named vllm would set VLLM_PORT, which vLLM reads as a setting of its own. */}}
  enableServiceLinks: false
  {{- if eq .Values.workload.kind "Job" }}
  restartPolicy: Never
  {{- end }}
  terminationGracePeriodSeconds: {{ add $pod.terminationGracePeriodSeconds (include "kvgauge.shutdownWait" .) }}
  {{- range $field, $value := omit $pod "labels" "annotations" "volumes" "terminationGracePeriodSeconds" }}
  {{- with $value }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if include "kvgauge.isNative" . }}
  initContainers: {{- include "kvgauge.sidecar" . | nindent 4 }}
  {{- end }}
  containers:
    - {{ include "kvgauge.engine" . | indent 6 | trim }}
    {{- if not (include "kvgauge.isNative" .) }}
    {{- include "kvgauge.sidecar" . | nindent 4 }}
    {{- end }}
  {{- $ours := list }}
  {{- range include "kvgauge.scratchMounts" . | fromYamlArray }}
  {{- $medium := ternary (dict "medium" "Memory") dict (eq .mountPath "/dev/shm") }}
  {{- $ours = append $ours (dict "name" .name "emptyDir" $medium) }}
  {{- end }}
  {{- if include "kvgauge.hasPersistence" . }}
  {{- $claim := .Values.persistence.existingClaim | default (include "kvgauge.fullname" .) }}
  {{- $ours = append $ours (dict "name" "engine-data" "persistentVolumeClaim" (dict "claimName" $claim)) }}
  {{- end }}
  volumes: {{- concat $ours (include "kvgauge.volumes" . | fromYamlArray) $pod.volumes | toYaml | nindent 4 }}
{{- end }}

{{/* The engine's writable folders, but for those where the values mount something else. */}}
{{- define "kvgauge.scratchMounts" -}}
{{- $folders := dict "/tmp" "engine-tmp" "/dev/shm" "engine-shm" "/home/engine" "engine-home" }}
{{- range .Values.engine.volumeMounts }}{{ $_ := unset $folders .mountPath }}{{ end }}
{{- range $path, $name := $folders }}
- {name: {{ $name }}, mountPath: {{ $path }}}
{{- end }}
{{- end }}

{{- define "kvgauge.engine" -}}
{{- $engine := deepCopy .Values.engine -}}
{{- if include "kvgauge.hasOurEngineImage" . -}}
{{- $args := list "demo" "--tiny" "--duration" (ternary "5s" "0" (eq .Values.workload.kind "Job")) -}}
{{- $resources := dict "requests" (dict "cpu" "250m" "memory" "768Mi") "limits" (dict "memory" "2Gi") -}}
{{- $_ := set $engine "image" (printf "%s-engine:%s" .Values.sidecar.image.repository (include "kvgauge.tag" .)) -}}
{{- $_ := set $engine "args" ($engine.args | default $args) -}}
{{- $_ := set $engine "resources" ($engine.resources | default $resources) -}}
{{- end -}}
{{- /* PyTorch asks for the user's name, and an image seldom has one for our user's number. */ -}}
{{- $ours := list (dict "name" "HOME" "value" "/home/engine") (dict "name" "USER" "value" "engine") -}}
{{- $theirs := dict -}}
{{- range $engine.env }}{{ $_ := set $theirs .name true }}{{ end -}}
{{- $env := list -}}
{{- range concat $ours (include "kvgauge.engineEnv" . | fromYamlArray) -}}
{{- if not (hasKey $theirs .name) }}{{ $env = append $env . }}{{ end -}}
{{- end -}}
{{- $_ := set $engine "env" (concat $env $engine.env) -}}
{{- $mounts := include "kvgauge.scratchMounts" . | fromYamlArray -}}
{{- if include "kvgauge.hasPersistence" . }}{{ $mounts = append $mounts (dict "name" "engine-data" "mountPath" "/data") }}{{ end -}}
{{- $_ := set $engine "volumeMounts" (concat $mounts $engine.volumeMounts) -}}
name: engine
{{- range $field, $value := $engine }}
{{- with $value }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}
