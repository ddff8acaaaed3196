{{- if include "kvgauge.hasCollector" . }}
{{- $collector := .Values.collector }}
{{- $sidecar := .Values.sidecar }}
{{- $suffix := include "kvgauge.collectorSuffix" . }}
{{- $name := print (include "kvgauge.fullname" .) $suffix }}
{{- $namespaces := include "kvgauge.engineNamespaces" . | fromYamlArray }}
{{- $scheme := include "kvgauge.scheme" . | upper }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvgauge.metadata" (list . $suffix dict) | nindent 2 }}
spec:
  # Two collectors would count every engine twice, even for the length of a rollout.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvgauge.collectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "kvgauge.collectorLabels" . | fromYaml) $collector.pod.labels (include "kvgauge.labels" . | fromYaml) | toYaml | nindent 8 }}
      {{- with mergeOverwrite (include "kvgauge.podAnnotations" . | fromYaml) $collector.pod.annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ quote $name }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- range $field, $value := merge (omit $collector.pod "labels" "annotations") (pick .Values.pod "imagePullSecrets" "securityContext") }}
      {{- with $value }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: kvgauge
          image: {{ include "kvgauge.image" . | quote }}
          imagePullPolicy: {{ $sidecar.image.pullPolicy }}
          args:
            - serve
            - --web.listen-address=:{{ int $sidecar.port }}
            {{- if $sidecar.webConfig.secretName }}
            - --web.config.file=/etc/kvgauge/web/web.yml
            {{- end }}
            - --push.listen-address=127.0.0.1:{{ int .Values.push.port }}
            - {{ print "--discovery.kubernetes.selector=" (include "kvgauge.engineSelector" .) | toJson }}
            {{- range $namespaces }}
            - --discovery.kubernetes.namespace={{ . }}
            {{- end }}
            - --discovery.kubernetes.port={{ $collector.port }}
            - --events.max-blocks={{ int64 $collector.maxBlocks }}
            {{- if $collector.inspectTokens }}
            - --events.inspect-tokens
            {{- end }}
            {{- range $collector.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: kvgauge, containerPort: {{ int $sidecar.port }}}
          livenessProbe:
            httpGet: {path: /-/healthy, port: {{ int $sidecar.port }}, scheme: {{ $scheme }}}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /-/ready, port: {{ int $sidecar.port }}, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          {{- $blocks := int (include "kvgauge.mebibytesOfBlocks" $collector.maxBlocks) }}
          {{- $requests := dict "cpu" "250m" "memory" (printf "%dMi" (add 128 $blocks)) }}
          {{- $limits := dict "memory" (printf "%dMi" (add 320 $blocks)) }}
          resources: {{- mergeOverwrite (dict "requests" $requests "limits" $limits) $collector.resources | toYaml | nindent 12 }}
          securityContext: {{- toYaml $sidecar.securityContext | nindent 12 }}
      {{- with $sidecar.webConfig.secretName }}
          volumeMounts:
            - {name: kvgauge-web, mountPath: /etc/kvgauge/web, readOnly: true}
      volumes:
        - name: kvgauge-web
          secret: {secretName: {{ quote . }}}
      {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kvgauge.metadata" (list . $suffix dict) | nindent 2 }}
automountServiceAccountToken: false
{{- range $namespaces }}
{{- $metadata := include "kvgauge.metadataAmongEngines" (list $ .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote (fromYaml $metadata).name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
