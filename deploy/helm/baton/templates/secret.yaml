{{- if not .Values.meshSecret.existingSecret }}
{{- $name := print (include "baton.name" .) "-mesh" }}
{{- $kept := dig "data" dict (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- $before := get $kept "secret" | b64dec | splitList "\n" | compact }}

{{- $data := dict }}
{{- $lines := list }}
{{- range .Values.meshSecret.generations }}
{{- $key := printf "generation-%d" (int .) }}
{{- $secret := get $kept $key | b64dec | default (randAlphaNum 48) }}
{{- $_ := set $data $key (b64enc $secret) }}
{{- $lines = append $lines $secret }}
{{- end }}

{{- /* Old and new pods run side by side, so each must accept what the other proves. */}}
{{- if and $before (not (and (has (first $lines) $before) (has (first $before) $lines))) }}
{{- fail (print
  "this change of meshSecret.generations would cut new pods off from the running ones. Go a step at a time, as in "
  "[1] to [1, 2] to [2, 1] to [2]. To accept an outage instead, first delete the Secret " $name
) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data: {{- set $data "secret" (join "\n" $lines | b64enc) | toYaml | nindent 2 }}
{{- end }}
