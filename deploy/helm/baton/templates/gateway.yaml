{{- $name := include "baton.name" . }}
{{- $pool := .Values.inferencePool | default dict }}
{{- if (.Values.httpRoute).enabled }}
{{- $route := .Values.httpRoute }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
  annotations: {{ $route.annotations | default dict | toJson }}
spec:
  parentRefs: {{ required "httpRoute needs httpRoute.parentRefs, which name its Gateway" ($route.parentRefs | default nil) | toJson }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range $path, $type := include "baton.publicPaths" . | fromJson }}
        - path: {type: {{ eq $type "Prefix" | ternary "PathPrefix" $type }}, value: {{ $path }}}
        {{- end }}
      {{- with $route.timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
      backendRefs:
        {{- if $pool.enabled }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}
        {{- else }}
        - {name: {{ $name }}, port: {{ int .Values.service.port }}}
        {{- end }}
{{- end }}
{{- if $pool.enabled }}
{{- if .Values.tlsSecret }}{{ fail "an InferencePool is reached by plain HTTP, so it cannot go with tlsSecret" }}{{ end }}
{{- /* The pool's members are the routers. They choose the workers, by what each has cached. */}}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "baton.members" . | nindent 6 }}
      app.kubernetes.io/component: router
  targetPorts:
    - number: {{ include "baton.httpPort" . }}
  {{- with $picker := $pool.endpointPicker }}
  {{- if $picker.name }}
  endpointPickerRef:
    name: {{ quote $picker.name }}
    port: {number: {{ $picker.port | default 9002 | int }}}
    failureMode: {{ $picker.failureMode | default "FailOpen" }}
  {{- end }}
  {{- end }}
{{- end }}
