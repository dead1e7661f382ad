{{- /* `helm test`: one chat through the Service. It runs where a router may, from the routers' image. */}}
{{- $settings := include "baton.settings" (dict "root" . "role" "router") | fromJson }}
{{- $name := include "baton.name" . }}
{{- $keys := .Values.apiKeySecret }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  labels: {{- include "baton.test" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext: {{ toJson .Values.podSecurityContext }}
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  nodeSelector: {{ $settings.nodeSelector | default dict | toJson }}
  tolerations: {{ $settings.tolerations | default list | toJson }}
  containers:
    - name: chat
      {{- include "baton.image" (dict "root" . "settings" $settings) | nindent 6 }}
      command: [baton]
      args:
        - chat
        - Say hello.
        - --max-tokens=8
        - --url=http{{ if .Values.tlsSecret }}s{{ end }}://{{ $name }}:{{ int .Values.service.port }}
        {{- if .Values.tlsSecret }}
        {{- /* The certificate has the name that clients use, and not the Service's. */}}
        - --insecure
        {{- end }}
        {{- if $keys.name }}
        - --api-key-file={{ include "baton.apiKeyFile" . }}
        {{- end }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 256Mi}
      securityContext: {{- include "baton.confined" . | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
  {{- if $keys.name }}
      volumeMounts:
        - {name: api-keys, mountPath: /secrets/api-keys, readOnly: true}
  volumes:
    - {name: api-keys, secret: {secretName: {{ quote $keys.name }}}}
  {{- end }}
