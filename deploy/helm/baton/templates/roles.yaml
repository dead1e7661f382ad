{{- range $role := prepend (include "baton.workerRoles" . | fromJsonArray) "router" }}
{{- $name := printf "%s-%s" (include "baton.name" $) $role }}
{{- $settings := include "baton.settings" (dict "root" $ "role" $role) | fromJson }}
{{- $workload := include "baton.workload" $settings | fromJson }}
{{- $pod := include "baton.pod" (dict "root" $ "role" $role "settings" $settings) }}
{{- $autoscaled := ($settings.autoscaling).enabled }}

{{- /*
An upgrade repeats the live count unless `replicas` has changed since the last one, which the annotation remembers.
Leaving the field out would reset it to 1, and any other number would undo a scaling or conflict with it. Only a
role that has been autoscaled from its start can do without the field.
*/}}
{{- $live := lookup $workload.apiVersion $workload.kind $.Release.Namespace $name }}
{{- $asked := int $settings.replicas | toString }}
{{- $askedBefore := dig "metadata" "annotations" "baton/replicas" "" $live }}
{{- $setsReplicas := or (not $autoscaled) $askedBefore }}
{{- $keepsCount := and $live (or $autoscaled (eq $asked $askedBefore)) }}
---
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  annotations:
    {{- if $setsReplicas }}
    baton/replicas: {{ quote $asked }}
    {{- end }}
    {{- if $autoscaled }}
    baton/scaled-object: {{ $name }}
    {{- end }}
spec:
  {{- if $setsReplicas }}
  replicas: {{ if $keepsCount }}{{ $live.spec.replicas }}{{ else }}{{ $asked }}{{ end }}
  {{- end }}
  {{- if eq $workload.kind "LeaderWorkerSet" }}
  {{- /* Its StatefulSets add a group's index and a hash of ten characters to the name, in a label. */}}
  {{- if gt (len $name) 48 }}{{ fail (printf "%s is too long for a LeaderWorkerSet: shorten the release's name" $name) }}{{ end }}
  {{- /* No rank is ready before all are, so the others cannot wait for the leader. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $settings.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ int $settings.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: {{- $pod | nindent 6 }}
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson $settings.rollingUpdate }}
  {{- /* Routers wait for workers, so both get the workers' time, and as much again for the download. */}}
  progressDeadlineSeconds: {{ mul 2 (max $settings.startupSeconds $.Values.workers.startupSeconds) }}
  selector:
    matchLabels:
      {{- include "baton.members" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template: {{- $pod | nindent 4 }}
  {{- end }}
{{- if $.Values.disruptionBudget.enabled }}
{{- /* Once one pod of a group is evicted none of it is ready, so the rest may follow and no other group can. */}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.members" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
