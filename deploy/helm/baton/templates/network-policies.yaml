{{- if .Values.networkPolicy.enabled }}
{{- $name := include "baton.name" . }}
{{- $ranks := 1 }}
{{- range $role := list "prefill" "decode" }}
{{- $settings := include "baton.settings" (dict "root" $ "role" $role) | fromJson }}
{{- $ranks = max $ranks $settings.ranks }}
{{- if gt (int $settings.nodes) 1 }}
{{- /* The links between ranks, and NCCL's own, use whatever ports the system picks. */}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  {{- $pods := include "baton.members" $ | fromYaml | merge (dict "app.kubernetes.io/component" $role) }}
  podSelector:
    matchLabels: {{ toJson $pods }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ toJson $pods }}
{{- end }}
{{- end }}
{{- $firstPort := include "baton.meshPort" . }}
---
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
        - {protocol: UDP, port: {{ $firstPort }}, endPort: {{ include "baton.portsPerRank" . | mul $ranks | add $firstPort -1 }}}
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
      from: {{ dict "podSelector" (dict "matchLabels" (include "baton.test" $ | fromYaml)) | append . | toJson }}
      {{- end }}
{{- with .Values.networkPolicy.egress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-egress
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.members" $ | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {{- include "baton.members" $ | nindent 14 }}
        - podSelector:
            matchLabels: {{- include "baton.etcd" $ | nindent 14 }}
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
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
