apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.members" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, protocol: TCP}
---
{{- /* Only for scrapers. Members find each other in etcd, and talk from pod to pod. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-metrics
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "baton.members" . | nindent 4 }}
  ports:
    - {name: http, port: {{ include "baton.httpPort" . }}, targetPort: http, protocol: TCP}
