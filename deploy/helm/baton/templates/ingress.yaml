{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: [{{ required "ingress.tlsSecret needs ingress.host" $ingress.host | quote }}]
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- range $path, $type := include "baton.publicPaths" . | fromJson }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service: {name: {{ include "baton.name" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
