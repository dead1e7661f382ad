{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "baton.name" . }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "baton.members" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  {{- $credentials := .Values.serviceMonitor.apiKeySecret.name | empty | ternary .Values.apiKeySecret .Values.serviceMonitor.apiKeySecret }}
  {{- $component := list "__meta_kubernetes_pod_label_app_kubernetes_io_component" | toJson }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      {{- if .Values.tlsSecret }}
      {{- /* Only routers have the certificate, so workers get an endpoint of their own. */}}
      scheme: https
      tlsConfig: {{ required "tlsSecret needs serviceMonitor.tlsConfig" (.Values.serviceMonitor.tlsConfig | default nil) | toJson }}
      relabelings: [{action: keep, sourceLabels: {{ $component }}, regex: router}]
      {{- end }}
      {{- if $credentials.name }}
      authorization:
        credentials: {{ toJson $credentials }}
      {{- end }}
    {{- if .Values.tlsSecret }}
    - port: http
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      relabelings: [{action: drop, sourceLabels: {{ $component }}, regex: router}]
    {{- end }}
{{- end }}
