{{- /* Values that the schema takes one by one, but that would not work together. This file makes no object. */ -}}
{{- $values := .Values }}
{{- $kind := $values.workload.kind }}

{{- if and (eq $kind "Job") (not (include "kvgauge.isNative" .)) }}
{{- fail "a Job needs a native sidecar, since a plain one would keep it from ever completing: use Kubernetes 1.29 or newer, and do not set sidecar.native to false" }}
{{- end }}
{{- if and $values.sidecar.webConfig.tls (not $values.sidecar.webConfig.secretName) }}
{{- fail "sidecar.webConfig.tls needs sidecar.webConfig.secretName: name the Secret that holds web.yml and the certificate" }}
{{- end }}
{{- if gt (len (compact (list $values.podMonitor.enabled $values.serviceMonitor.enabled $values.scrapeAnnotations.enabled))) 1 }}
{{- fail "a pod that is scraped twice counts twice: enable only one of podMonitor, serviceMonitor and scrapeAnnotations" }}
{{- end }}
{{- $mayServe := or (eq $kind "None") $values.upstreams (and (eq $kind "Deployment") (or (not (include "kvgauge.isDemo" .)) $values.engine.command)) }}
{{- if and $values.networkPolicy.enabled (not $values.engine.ports) $mayServe }}
{{- fail "networkPolicy would close the engine's own ports: list those that must stay open in engine.ports" }}
{{- end }}
{{- if regexMatch ":[^/]*$" $values.sidecar.image.repository }}
{{- fail "sidecar.image.repository ends in a tag: put that in sidecar.image.tag" }}
{{- end }}
{{- if and $values.upstreams (include "kvgauge.hasOurEngineImage" .) }}
{{- fail "upstreams needs an engine to read: set engine.image, or workload.kind to None if the pods are your own" }}
{{- end }}

{{- if include "kvgauge.hasPersistence" . }}
{{- if eq $kind "None" }}
{{- fail "persistence is for the chart's own pod, and workload.kind is None: turn it off" }}
{{- end }}
{{- if gt (int $values.workload.replicas) 1 }}
{{- fail "persistence is one volume for one pod: set workload.replicas to 1, or turn it off and mount an emptyDir at /data" }}
{{- end }}
{{- range $values.engine.volumeMounts }}
{{- if eq .mountPath "/data" }}{{ fail "persistence is mounted at /data, and so is a volume of engine.volumeMounts: drop one" }}{{ end }}
{{- end }}
{{- end }}

{{- $names := list }}
{{- range $values.upstreams }}
{{- if has .name $names }}{{ fail (printf "two upstreams are named %q: give each its own name" .name) }}{{ end }}
{{- $names = append $names .name }}
{{- end }}
{{- if kindIs "slice" $values.push.expect }}
{{- range $values.push.expect }}
{{- if has . $names }}
{{- fail (printf "%q is an upstream, which is always expected: take it out of push.expect" .) }}
{{- end }}
{{- end }}
{{- end }}

{{- $ports := list (list "sidecar.port" $values.sidecar.port) (list "push.port" $values.push.port) }}
{{- with $values.events.upstream }}
{{- if not (has . $names) }}
{{- fail (printf "events.upstream is %q, but no upstream has that name: add it to upstreams" .) }}
{{- end }}
{{- if and (ne $kind "None") (not (contains "KV_EVENTS_CONFIG" (toJson (list $values.engine.command $values.engine.args)))) }}
{{- fail "the engine would send no events: add --kv-events-config=$(KV_EVENTS_CONFIG) to engine.args" }}
{{- end }}
{{- if and $values.events.sharedReplay (not $values.events.shared) }}
{{- fail "events.sharedReplay offers past events to subscribers that cannot get the live ones: set events.shared=true too" }}
{{- end }}
{{- $collectorAdmitted := and (include "kvgauge.hasCollector" $) $values.collector.withSidecars $values.collector.networkPolicy.enabled }}
{{- if and $values.events.shared $values.networkPolicy.enabled (not $values.networkPolicy.eventsFrom) (not $collectorAdmitted) }}
{{- fail "shared events contain prompts, so networkPolicy will not open them to anyone: name your router in networkPolicy.eventsFrom" }}
{{- end }}
{{- $ports = concat $ports (list (list "events.port" $values.events.port) (list "events.replayPort" $values.events.replayPort)) }}
{{- end }}
{{- range $values.engine.ports }}
{{- if eq (.protocol | default "TCP") "TCP" }}{{ $ports = append $ports (list "engine.ports" .containerPort) }}{{ end }}
{{- end }}
{{- $taken := dict }}
{{- range $ports }}
{{- $port := toString (int (last .)) }}
{{- if hasKey $taken $port }}
{{- fail (printf "%s and %s both use port %s, and containers of a pod share their ports: change one" (get $taken $port) (first .) $port) }}
{{- end }}
{{- $_ := set $taken $port (first .) }}
{{- end }}

{{- if include "kvgauge.hasCollector" . }}
{{- $collector := $values.collector }}
{{- $policy := $collector.networkPolicy }}
{{- if not $collector.selector }}
{{- fail "the collector needs the labels of the engines' pods: set collector.selector, as in --set collector.selector.app=vllm" }}
{{- end }}
{{- if and (hasKey $collector.selector "kvgauge") (not $collector.withSidecars) }}
{{- fail "collector.selector names pods that have a sidecar, which the collector skips: set collector.withSidecars=true" }}
{{- end }}
{{- if and $collector.withSidecars $values.scrapeAnnotations.enabled }}
{{- fail "annotations cannot drop the series that the sidecars give too, so they would count twice: with collector.withSidecars, use podMonitor or serviceMonitor" }}
{{- end }}
{{- $followsOurPods := and (ne $kind "None") (eq (toString $collector.selector.kvgauge) (include "kvgauge.fullname" .)) }}
{{- if and $followsOurPods (not $values.events.shared) }}
{{- fail "the engine's events stay on loopback, where the collector cannot read them: set events.shared=true and events.sharedReplay=true" }}
{{- end }}
{{- if $policy.enabled }}
{{- if and $collector.withSidecars $values.networkPolicy.enabled (eq $policy.otherPorts "open") }}
{{- fail "collector.networkPolicy would open the ports that networkPolicy closes: set collector.networkPolicy.otherPorts=unchanged" }}
{{- end }}
{{- $eventPorts := include "kvgauge.eventPorts" . | fromJsonArray }}
{{- if gt (atoi (last $eventPorts)) 65535 }}
{{- fail "the last rank's event port would be over 65535: lower collector.networkPolicy.eventPort, replayPort or ranks" }}
{{- end }}
{{- if has (printf "%05d" (int $collector.port)) $eventPorts }}
{{- fail (printf "collector.port %v is also an event port: correct it, or the ports and ranks of collector.networkPolicy" $collector.port) }}
{{- end }}
{{- if and $followsOurPods (or (ne (int $policy.eventPort) (int $values.events.port)) (ne (int $policy.replayPort) (int $values.events.replayPort)) (lt (int $policy.ranks) (int ($values.events.ranks | default 1)))) }}
{{- fail "collector.networkPolicy would miss some of the engine's event ports: give it the ports and ranks of events" }}
{{- end }}
{{- end }}
{{- end }}
