{{/* What every object's name begins with. It leaves room for the longest suffix in 63 characters. */}}
{{- define "baton.name" -}}
{{- $chart := .Values.nameOverride | default "baton" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-" $chart) (contains $chart .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 55 | trimSuffix "-" -}}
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

{{- define "baton.test" -}}
app.kubernetes.io/name: baton-test
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.members" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "baton.serviceAccount" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{- $account.name | default (empty $account.create | ternary "" (include "baton.name" .)) -}}
{{- end }}

{{/* As JSON: the routes that an Ingress or a Gateway passes on. */}}
{{- define "baton.publicPaths" -}}
{"/v1": "Prefix", "/generate": "Exact", "/tokenize": "Exact", "/detokenize": "Exact"}
{{- end }}

{{- define "baton.httpPort" }}8000{{ end }}

{{/* Each of a pod's ranks takes nine ports from here on: its own, and eight for the lanes of bulk data. */}}
{{- define "baton.meshPort" }}7400{{ end }}
{{- define "baton.portsPerRank" }}9{{ end }}
{{/* Where the ranks of a group that spans nodes meet. */}}
{{- define "baton.groupPort" }}7399{{ end }}

{{/* As JSON: the workers' roles. Only a model that takes images has a use for encode, so it is there once asked for. */}}
{{- define "baton.workerRoles" -}}
{{- $encode := .Values.encode | default dict -}}
["prefill", "decode"{{ if or $encode.replicas ($encode.autoscaling).enabled }}, "encode"{{ end }}]
{{- end }}

{{/* As JSON: the values that apply to a `role`, with the `nodes` of one replica and the `ranks` in one pod. */}}
{{- define "baton.settings" -}}
{{- $values := .root.Values -}}
{{- $settings := deepCopy (pick $values
  "image" "flags" "env" "envFrom" "initContainers" "extraContainers" "volumes" "volumeMounts" "podLabels" "podAnnotations"
  "nodeSelector" "tolerations" "affinity" "priorityClassName"
) -}}
{{- $_ := set $settings "serviceAccountName" (include "baton.serviceAccount" .root) -}}
{{- range eq .role "router" | ternary (list .role) (list "workers" .role) -}}
  {{- $narrower := deepCopy (get $values .) -}}
  {{- /* A digest names one image, so it must not outlast a change of image. */ -}}
  {{- if or ($narrower.image).repository ($narrower.image).tag }}{{ $_ := unset $settings.image "digest" }}{{ end -}}
  {{- $settings = mergeOverwrite $settings $narrower -}}
{{- end -}}
{{- $one := dict "size" 1 "nodes" 1 -}}
{{- range $kind := list "tensorParallel" "pipelineParallel" "expertParallel" -}}
  {{- $_ := set $settings $kind (get $settings $kind | default $one) -}}
  {{- if mod (get $settings $kind).size (get $settings $kind).nodes -}}
    {{- fail (printf "%s: %s.size must be a multiple of %s.nodes" $.role $kind $kind) -}}
  {{- end -}}
{{- end -}}
{{- /* A stage's tensor ranks and its expert ranks are the same ranks. */ -}}
{{- $size := max $settings.tensorParallel.size $settings.expertParallel.size | mul $settings.pipelineParallel.size -}}
{{- $nodes := max $settings.tensorParallel.nodes $settings.expertParallel.nodes | mul $settings.pipelineParallel.nodes -}}
{{- merge (dict "nodes" $nodes "ranks" (div $size $nodes)) $settings | toJson -}}
{{- end }}

{{/* As JSON: the kind of object that runs a role with these settings. */}}
{{- define "baton.workload" -}}
{{- if gt (int .nodes) 1 -}}
{"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
{{- else -}}
{"apiVersion": "apps/v1", "kind": "Deployment"}
{{- end -}}
{{- end }}
