{{- range $role := list "router" "prefill" "decode" }}
{{- $name := printf "%s-%s" (include "baton.name" $) $role }}
{{- $settings := deepCopy (pick $.Values "image" "flags" "env") }}
{{- if ne $role "router" }}{{ $settings = mergeOverwrite $settings (deepCopy $.Values.workers) }}{{ end }}
{{- $settings = mergeOverwrite $settings (deepCopy (get $.Values $role)) }}
{{- $autoscaled := ($settings.autoscaling).enabled }}

{{- /*
An upgrade repeats the live count unless `replicas` has changed since the last one, which the annotation remembers.
Leaving the field out would reset it to 1, and any other number would undo a scaling or conflict with it. Only a
Deployment that has been autoscaled from its start can do without the field.
*/}}
{{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace $name }}
{{- $asked := int $settings.replicas | toString }}
{{- $askedBefore := dig "metadata" "annotations" "baton/replicas" "" $live }}
{{- $setsReplicas := or (not $autoscaled) $askedBefore }}
{{- $keepsCount := and $live (or $autoscaled (eq $asked $askedBefore)) }}
---
apiVersion: apps/v1
kind: Deployment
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
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson $settings.rollingUpdate }}
  {{- /* Routers wait for workers, so both get the workers' time, and as much again for the download. */}}
  progressDeadlineSeconds: {{ mul 2 (max $settings.startupSeconds $.Values.workers.startupSeconds) }}
  selector:
    matchLabels:
      {{- include "baton.members" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template: {{- include "baton.pod" (dict "root" $ "role" $role "settings" $settings) | nindent 4 }}
{{- if $.Values.disruptionBudget.enabled }}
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
