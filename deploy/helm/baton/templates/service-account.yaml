{{- if (.Values.serviceAccount).create }}
{{- /* It has no rights in the cluster. It is there for a cloud's workload identity, which goes by its annotations. */}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "baton.serviceAccount" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
  annotations: {{ .Values.serviceAccount.annotations | default dict | toJson }}
automountServiceAccountToken: false
{{- end }}
