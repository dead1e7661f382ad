{{- if .Values.networkPolicy.enabled }}
{{- $name := include "baton.name" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-mesh
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.members" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "baton.members" . | nindent 14 }}
      ports:
        - {protocol: UDP, port: {{ include "baton.meshPort" . }}, endPort: {{ include "baton.lastLanePort" . }}}
    {{- /* /metrics shares the API's port, so opening it to every pod would undo a list of clients. */}}
    {{- $everyPod := empty .Values.networkPolicy.clients | ternary (list (dict "namespaceSelector" dict)) list }}
    {{- with .Values.networkPolicy.scrapers | default $everyPod }}
    - from: {{ toJson . }}
      ports:
        - {protocol: TCP, port: http}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-api
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.members" . | nindent 6 }}
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: http}
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- if not .Values.etcd.urls }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-etcd
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.etcd" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "baton.members" . | nindent 14 }}
      ports:
        - {protocol: TCP, port: client}
{{- end }}
{{- end }}
