{{- /* One member with no lasting storage is enough: it holds only records that the workers write again. */}}
{{- if not .Values.etcd.urls }}
{{- if or .Values.etcd.caSecret .Values.etcd.clientSecret .Values.etcd.user }}
{{- fail "etcd.caSecret, etcd.clientSecret and etcd.user are for an etcd of your own: set etcd.urls too" }}
{{- end }}
{{- $name := print (include "baton.name" .) "-etcd" }}
{{- $bundled := .Values.etcd.bundled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "baton.etcd" . | nindent 4 }}
spec:
  replicas: 1
  {{- /* Two at once would be two directories behind one name. */}}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "baton.etcd" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.etcd" . | nindent 8 }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $bundled.nodeSelector }}
      tolerations: {{ toJson $bundled.tolerations }}
      volumes:
        - {name: data, emptyDir: {}}
      containers:
        - name: etcd
          image: {{ quote $bundled.image }}
          command: [etcd]
          args:
            - --data-dir=/data/etcd
            - --listen-client-urls=http://{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}:2379
            - --advertise-client-urls=http://{{ $name }}:2379
            - --listen-peer-urls=http://127.0.0.1:2380
            - --auto-compaction-retention=1h
          volumeMounts:
            - {name: data, mountPath: /data}
          resources: {{ toJson $bundled.resources }}
          securityContext: {{- include "baton.confined" . | nindent 12 }}
          ports:
            - {name: client, containerPort: 2379, protocol: TCP}
          livenessProbe:
            httpGet: {path: /health, port: client}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 2
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "baton.etcd" . | nindent 4 }}
spec:
  selector: {{- include "baton.etcd" . | nindent 4 }}
  ports:
    - {name: client, port: 2379, targetPort: client, protocol: TCP}
{{- end }}
