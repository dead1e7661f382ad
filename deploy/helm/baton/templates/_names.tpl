{{/* What every object's name begins with. It leaves room for the longest suffix in 63 characters. */}}
{{- define "baton.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-baton") (contains "baton" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 55 | trimSuffix "-" -}}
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

{{- define "baton.labels" -}}
{{ include "baton.members" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "baton.httpPort" }}8000{{ end }}

{{/* The lanes for bulk data take the eight ports after the first. */}}
{{- define "baton.meshPort" }}7400{{ end }}
{{- define "baton.lastLanePort" }}7408{{ end }}
