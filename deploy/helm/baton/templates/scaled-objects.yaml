{{- $keda := .Values.keda }}
{{- range $role := include "baton.workerRoles" . | fromJsonArray }}
{{- $autoscaling := (get $.Values $role).autoscaling }}
{{- if $autoscaling.enabled }}
{{- if gt (int $autoscaling.minReplicas) (int $autoscaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas" $role) }}
{{- end }}
{{- if not (or $keda.selector $.Values.serviceMonitor.enabled) }}
{{- fail "autoscaling needs the routers' metrics: set serviceMonitor.enabled, or keda.selector if you scrape them yourself" }}
{{- end }}
{{- $name := printf "%s-%s" (include "baton.name" $) $role }}
{{- $monitored := printf "namespace=%q,service=\"%s-metrics\"" $.Release.Namespace (include "baton.name" $) }}
{{- $series := printf "{%s,role=%q}" ($keda.selector | default $monitored) $role }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  {{- $workload := include "baton.settings" (dict "root" $ "role" $role) | fromJson | include "baton.workload" | fromJson }}
  scaleTargetRef: {{ set $workload "name" $name | toJson }}
  minReplicaCount: {{ int $autoscaling.minReplicas }}
  maxReplicaCount: {{ int $autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- /* The routers damp the signal. This only bridges a router's restart, which forgets its history. */}}
        scaleDown: {stabilizationWindowSeconds: 60}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs keda.prometheusUrl" $keda.prometheusUrl | quote }}
        {{- /* Every router sees the same workers, but each has a queue of its own. */}}
        query: {{ printf "ceil(max(baton_workers_needed%s) + sum(baton_workers_needed_for_queue%s))" $series $series | quote }}
        threshold: "1"
        {{- /* Missing metrics must hold the count, and not read as an idle mesh. */}}
        ignoreNullValues: "false"
      {{- if $keda.authentication.name }}
        authModes: {{ quote $keda.authentication.modes }}
      authenticationRef: {name: {{ quote $keda.authentication.name }}}
      {{- end }}
{{- end }}
{{- end }}
