{{/* What every object's name begins with. It leaves room for the longest suffix in 63 characters. */}}
{{- define "baton.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-baton") (contains "baton" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{/* Selects the routers and workers. `baton --release` finds them by these labels and the component. */}}
{{- define "baton.members" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "baton.etcd" -}}
app.kubernetes.io/name: baton-etcd
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.members" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "baton.httpPort" }}8000{{ end }}

{{/* Each of a pod's ranks takes nine ports from here on: its own, and eight for the lanes of bulk data. */}}
{{- define "baton.meshPort" }}7400{{ end }}
{{- define "baton.portsPerRank" }}9{{ end }}
{{/* Where the ranks of a group that spans nodes meet. */}}
{{- define "baton.groupPort" }}7399{{ end }}

{{/* As JSON: the values that apply to a `role`, with the `nodes` of one replica and the `ranks` in one pod. */}}
{{- define "baton.settings" -}}
{{- $values := .root.Values -}}
{{- $settings := deepCopy (pick $values "image" "flags" "env") -}}
{{- if ne .role "router" }}{{ $settings = mergeOverwrite $settings (deepCopy $values.workers) }}{{ end -}}
{{- $settings = mergeOverwrite $settings (deepCopy (get $values .role)) -}}
{{- $group := $settings.expertParallel | default (dict "size" 1 "nodes" 1) -}}
{{- if mod $group.size $group.nodes -}}
  {{- fail (printf "%s: expertParallel.size must be a multiple of expertParallel.nodes" .role) -}}
{{- end -}}
{{- merge (dict "nodes" $group.nodes "ranks" (div $group.size $group.nodes)) $settings | toJson -}}
{{- end }}

{{/* As JSON: the kind of object that runs a role with these settings. */}}
{{- define "baton.workload" -}}
{{- if gt (int .nodes) 1 -}}
{"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
{{- else -}}
{"apiVersion": "apps/v1", "kind": "Deployment"}
{{- end -}}
{{- end }}
