{{/* The parts of a role's pod. Each takes `root`, the `role`'s name, and its merged `settings`. */}}

{{- define "baton.image" -}}
{{- $image := .settings.image -}}
{{- $tag := $image.tag | default (print .root.Chart.AppVersion (empty (.settings.gpu).enabled | ternary "-cpu" "-cuda")) -}}
image: {{ print $image.repository (empty $image.digest | ternary (print ":" $tag) (print "@" $image.digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "baton.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Numbers go through JSON, which never writes a million as 1e+06. */}}
{{- define "baton.text" }}{{ kindIs "string" . | ternary . (toJson .) }}{{ end }}

{{/* The flags that a worker's values come to, where they are not the default. */}}
{{- define "baton.workerFlags" -}}
{{- $settings := .settings -}}
{{- $store := .root.Values.kvStore -}}
{{- range $kind := list "tensor" "pipeline" "expert" }}
{{- $size := (get $settings (print $kind "Parallel")).size | int }}
{{- if gt $size 1 }}
{{ $kind }}-parallel-size: {{ $size }}
{{- end }}
{{- end }}
{{- if gt (int $settings.nodes) 1 }}
nnodes: {{ int $settings.nodes }}
{{- /* The LeaderWorkerSet's webhook sets these two variables. */}}
node-rank: $(LWS_WORKER_INDEX)
dist-init-addr: $(LWS_LEADER_ADDRESS):{{ include "baton.groupPort" . }}
{{- /* A pod may get its node, its image and its weights long after the others. */}}
dist-timeout: {{ int $settings.startupSeconds }}s
{{- end }}
{{- with .root.Values.numSpeculativeTokens }}
num-speculative-tokens: {{ int . }}
{{- end }}
{{- if ne $settings.activationScales "auto" }}
activation-scales: {{ $settings.activationScales }}
{{- end }}
{{- with $settings.hostCache.tokens }}
host-cache-tokens: {{ int . }}
{{- end }}
{{- if and $store.volume $store.s3.url }}{{ fail "kvStore takes a volume or s3.url, not both" }}{{ end }}
{{- with empty $store.volume | ternary $store.s3.url "/kv-store" }}
kv-store: {{ quote . }}
{{- end }}
{{- with $store.maxSize }}
kv-store-max-size: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "baton.args" -}}
{{- $values := .root.Values -}}
{{- $flags := dict -}}
{{- if eq .role "router" -}}
  {{- /* `kubectl port-forward` arrives on loopback. */ -}}
  {{- $flags = dict "host" (ternary "::" "0.0.0.0" $values.ipv6) "served-model-name" $values.model.name -}}
  {{- /* As arguments, these stop an image that is too old to know them. As variables, it would serve without them. */ -}}
  {{- if $values.apiKeySecret.name }}{{ $_ := set $flags "api-key-file" (include "baton.apiKeyFile" .root) }}{{ end -}}
  {{- if $values.tlsSecret -}}
    {{- $_ := set $flags "ssl-certfile" "/secrets/tls/tls.crt" -}}
    {{- $_ := set $flags "ssl-keyfile" "/secrets/tls/tls.key" -}}
  {{- end -}}
{{- else -}}
  {{- $flags = dict "host" "$(BATON_ADVERTISE_ADDRESS)" "device" (ternary "cuda" "cpu" .settings.gpu.enabled) -}}
  {{- $_ := set $flags "transport" (ternary "auto" "quic" .settings.rdma.enabled) -}}
  {{- $flags = include "baton.workerFlags" . | fromYaml | merge $flags -}}
{{- end -}}
- {{ .role }}
- --port={{ include "baton.httpPort" . }}
- --drain-timeout={{ int $values.drainSeconds }}s
{{- range $flag, $value := mergeOverwrite $flags .settings.flags }}
{{- if not (kindIs "bool" $value) }}
- {{ printf "--%s=%s" $flag (include "baton.text" $value) | quote }}
{{- else if $value }}
- --{{ $flag }}
{{- end }}
{{- end }}
{{- end }}

{{/*
These are variables rather than arguments so that a command under `kubectl exec` has them too. With `offline`, a download
step has run: the container then needs no token, and keeps its commit when it restarts.
*/}}
{{- define "baton.env" -}}
{{- $values := .root.Values -}}
{{- $etcd := $values.etcd -}}
{{- $bundled := printf "http://%s-etcd:2379" (include "baton.name" .root) -}}
{{- $env := dict
  "BATON_MODEL" (empty $values.model.volume | ternary $values.model.name (clean (print "/model/" $values.model.path)))
  "BATON_ADVERTISE_ADDRESS" (dict "fieldRef" (dict "fieldPath" "status.podIP"))
  "BATON_MESH_BIND" (print "[$(BATON_ADVERTISE_ADDRESS)]:" (include "baton.meshPort" .))
  "BATON_SECRET_FILE" "/secrets/mesh/secret"
  "BATON_ETCD" (join "," $etcd.urls | default $bundled)
  "BATON_ETCD_PREFIX" ($etcd.prefix | default (printf "/baton/%s/%s" .root.Release.Namespace .root.Release.Name))
  "HF_HOME" "/cache/huggingface"
  "XDG_CACHE_HOME" "/cache"
-}}
{{- if and $values.model.revision (not $values.model.volume) -}}
  {{- $_ := set $env "BATON_REVISION" $values.model.revision -}}
{{- end -}}
{{- if .isWorker -}}
  {{- /* It changes with the model's values, which tells routers that the new weights are meant to serve. */ -}}
  {{- $_ := set $env "BATON_WEIGHT_VERSION" (omit $values.model "tokenSecret" "downloadFirst" | toJson | sha256sum | trunc 12) -}}
{{- end -}}
{{- if .offline -}}
  {{- $_ := set $env "HF_HUB_OFFLINE" "1" -}}
{{- else if $values.model.tokenSecret.name -}}
  {{- $_ := set $env "HF_TOKEN" (dict "secretKeyRef" $values.model.tokenSecret) -}}
{{- end -}}
{{- if and (eq .role "router") $values.apiKeySecret.name -}}
  {{- $_ := set $env "BATON_API_KEY_FILE" (include "baton.apiKeyFile" .root) -}}
{{- end -}}
{{- if and (eq .role "router") $values.tlsSecret -}}
  {{- /* A command in the pod reaches its router on loopback, which no certificate names. */ -}}
  {{- $_ := set $env "BATON_URL" (print "https://127.0.0.1:" (include "baton.httpPort" .)) -}}
  {{- $_ := set $env "BATON_INSECURE" "true" -}}
{{- end -}}
{{- if $etcd.caSecret -}}
  {{- $_ := set $env "BATON_ETCD_CA_FILE" "/secrets/etcd-ca/ca.crt" -}}
{{- end -}}
{{- if $etcd.clientSecret -}}
  {{- $_ := set $env "BATON_ETCD_CERT_FILE" "/secrets/etcd-client/tls.crt" -}}
  {{- $_ := set $env "BATON_ETCD_KEY_FILE" "/secrets/etcd-client/tls.key" -}}
{{- end -}}
{{- if $etcd.user -}}
  {{- $_ := required "etcd.user needs etcd.passwordSecret.name" $etcd.passwordSecret.name -}}
  {{- $_ := set $env "BATON_ETCD_USER" $etcd.user -}}
  {{- $_ := set $env "BATON_ETCD_PASSWORD_FILE" (print "/secrets/etcd-password/" $etcd.passwordSecret.key) -}}
{{- end -}}
{{- $s3 := $values.kvStore.s3 -}}
{{- if and $s3.url .isWorker -}}
  {{- $secret := required "kvStore.s3.url needs kvStore.s3.secret" $s3.secret -}}
  {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" -}}
    {{- $_ := set $env . (dict "secretKeyRef" (dict "name" $secret "key" .)) -}}
  {{- end -}}
  {{- with $s3.region }}{{ $_ := set $env "AWS_REGION" . }}{{ end -}}
  {{- with $s3.endpoint }}{{ $_ := set $env "AWS_ENDPOINT_URL" . }}{{ end -}}
{{- end -}}
{{- range $name, $value := .settings.env }}{{ $_ := set $env $name $value }}{{ end -}}
{{- /* The names come out sorted, so the pod's address is defined before the bind refers to it. */ -}}
{{- range $name, $value := $env }}
- name: {{ quote $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value }}
  {{- else }}
  value: {{ include "baton.text" $value | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "baton.apiKeyFile" }}/secrets/api-keys/{{ .Values.apiKeySecret.key }}{{ end }}

{{/* The Secrets that are mounted under /secrets, by folder. The kubelet updates their files when they change. */}}
{{- define "baton.secrets" -}}
{{- $values := .root.Values -}}
{{- $etcd := $values.etcd -}}
mesh: {secretName: {{ $values.meshSecret.existingSecret | default (print (include "baton.name" .root) "-mesh") | quote }}}
{{- if eq .role "router" }}
{{- with $values.apiKeySecret.name }}
api-keys: {secretName: {{ quote . }}, items: [{{ dict "key" $values.apiKeySecret.key "path" $values.apiKeySecret.key | toJson }}]}
{{- end }}
{{- with $values.tlsSecret }}
tls: {secretName: {{ quote . }}}
{{- end }}
{{- end }}
{{- with $etcd.caSecret }}
etcd-ca: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- with $etcd.clientSecret }}
etcd-client: {secretName: {{ quote . }}}
{{- end }}
{{- if $etcd.user }}
etcd-password: {secretName: {{ quote $etcd.passwordSecret.name }}}
{{- end }}
{{- end }}

{{/* The volumes that only some workers have, by mount path. NCCL needs more shared memory than a container's 64 MiB. */}}
{{- define "baton.workerVolumes" -}}
{{- if and .root.Values.kvStore.volume (ne .role "router") }}
/kv-store: {{ merge (dict "name" "kv-store") .root.Values.kvStore.volume | toJson }}
{{- end }}
{{- if and (.settings.gpu).enabled (gt (mul .settings.ranks .settings.nodes) 1) }}
/dev/shm: {name: shm, emptyDir: {medium: Memory}}
{{- end }}
{{- end }}

{{- define "baton.volumes" -}}
- {{ merge (dict "name" "cache") (.settings.cache | default (dict "emptyDir" dict)) | toJson }}
{{- with .root.Values.model.volume }}
- {{ merge (dict "name" "model") . | toJson }}
{{- end }}
{{- range $folder, $source := include "baton.secrets" . | fromYaml }}
{{- /* Mode 0440. Without a group, the files are root's and must stay readable by all. */}}
{{- if $.root.Values.podSecurityContext.fsGroup }}{{ $_ := set $source "defaultMode" 288 }}{{ end }}
- {name: {{ $folder }}, secret: {{ toJson $source }}}
{{- end }}
{{- range include "baton.workerVolumes" . | fromYaml }}
- {{ toJson . }}
{{- end }}
{{- range .settings.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "baton.mounts" -}}
- {name: cache, mountPath: /cache}
{{- if .root.Values.model.volume }}
- {name: model, mountPath: /model, readOnly: true}
{{- end }}
{{- range $folder, $_ := include "baton.secrets" . | fromYaml }}
- {name: {{ $folder }}, mountPath: /secrets/{{ $folder }}, readOnly: true}
{{- end }}
{{- range $path, $volume := include "baton.workerVolumes" . | fromYaml }}
- {name: {{ $volume.name }}, mountPath: {{ $path }}}
{{- end }}
{{- range .settings.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "baton.resources" -}}
{{- $devices := dict -}}
{{- if (.settings.gpu).enabled }}{{ $_ := set $devices .settings.gpu.resource .settings.ranks }}{{ end -}}
{{- if (.settings.rdma).enabled -}}
  {{- range .settings.rdma.rails -}}
    {{- $resource := .resource | default $.settings.rdma.resource -}}
    {{- $_ := set $devices $resource (add1 (get $devices $resource | default 0)) -}}
  {{- else -}}
    {{- $_ := set $devices .settings.rdma.resource 1 -}}
  {{- end -}}
{{- end -}}
{{- merge (deepCopy .settings.resources) (empty $devices | ternary dict (dict "limits" $devices)) | toJson -}}
{{- end }}

{{- define "baton.pod" -}}
{{- $values := .root.Values -}}
{{- $settings := .settings -}}
{{- $isRouter := eq .role "router" -}}
{{- $scheme := and $isRouter $values.tlsSecret | empty | ternary "HTTP" "HTTPS" -}}
{{- $isDummy := eq (get $settings.flags "load-format" | toString) "dummy" -}}
{{- $downloads := and $values.model.downloadFirst (not (or $isRouter $values.model.volume $isDummy (hasPrefix "s3://" $values.model.name))) -}}
{{- $locksMemory := or (and ($settings.rdma).enabled $settings.rdma.lockMemory) ($settings.hostCache).lockMemory -}}
metadata:
  labels:
    {{- include "baton.members" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
    {{- with $settings.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    kubectl.kubernetes.io/default-container: baton
    {{- /* A process reads its secrets once, so each step of a rotation has to replace the pods. */}}
    baton/secret-generations: {{ join "," $values.meshSecret.generations | quote }}
    {{- if ($settings.rdma).enabled }}
    {{- $networks := $settings.rdma.networks | default list }}
    {{- range $settings.rdma.rails }}{{ $networks = append $networks .network }}{{ end }}
    {{- with $networks }}
    k8s.v1.cni.cncf.io/networks: {{ join "," . | quote }}
    {{- end }}
    {{- end }}
    {{- with $settings.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- /* A Service named baton would otherwise set BATON_PORT, which is the flag --port. */}}
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- /* The margin is for the last tokens to be delivered, and for leaving etcd. */}}
  terminationGracePeriodSeconds: {{ add $values.drainSeconds $settings.lingerSeconds 30 }}
  securityContext: {{ toJson $values.podSecurityContext }}
  imagePullSecrets: {{ toJson $values.imagePullSecrets }}
  {{- range list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
  {{- if get $settings . }}
  {{ . }}: {{ get $settings . | toJson }}
  {{- end }}
  {{- end }}
  topologySpreadConstraints:
    {{- range $settings.topologySpreadConstraints }}
    - {{ toJson . }}
    {{- else }}
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "baton.members" .root | nindent 10 }}
          app.kubernetes.io/component: {{ .role }}
    {{- end }}
  volumes: {{- include "baton.volumes" . | nindent 4 }}
  {{- if or $downloads $settings.initContainers }}
  initContainers:
  {{- end }}
    {{- range $settings.initContainers }}
    - {{ toJson . }}
    {{- end }}
  {{- if $downloads }}
    - name: download
      {{- include "baton.image" . | nindent 6 }}
      command: [baton]
      args: [download]
      env: {{- include "baton.env" . | trim | nindent 8 }}
      {{- with $settings.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      volumeMounts: {{- include "baton.mounts" . | nindent 8 }}
      resources: {{ toJson $settings.resources }}
      securityContext: {{- include "baton.confined" . | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
  {{- end }}
  containers:
    - name: baton
      {{- include "baton.image" . | nindent 6 }}
      {{- if $locksMemory }}
      {{- /*
      Kubernetes gives an added capability to root alone. Any other user gets it only by running a file that carries it,
      and that counts as an escalation.
      */}}
      command: [baton-memlock]
      securityContext:
        allowPrivilegeEscalation: true
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [IPC_LOCK]}
      {{- else }}
      command: [baton]
      securityContext: {{- include "baton.confined" . | nindent 8 }}
      {{- end }}
      args: {{- include "baton.args" . | nindent 8 }}
      env: {{- include "baton.env" (merge (dict "offline" $downloads "isWorker" (not $isRouter)) .) | trim | nindent 8 }}
      {{- with $settings.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      volumeMounts: {{- include "baton.mounts" . | nindent 8 }}
      resources: {{ include "baton.resources" . }}
      terminationMessagePolicy: FallbackToLogsOnError
      ports:
        - {name: http, containerPort: {{ include "baton.httpPort" . }}, protocol: TCP}
        - {name: mesh, containerPort: {{ include "baton.meshPort" . }}, protocol: UDP}
      startupProbe:
        httpGet: {path: {{ ternary "/health" "/ready" $isRouter }}, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div $settings.startupSeconds 2 }}
      livenessProbe:
        httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 3
      {{- /*
      A router with no worker stays in the Service, to answer 503. Its threshold outlasts the 8 s for which etcd lists a
      worker that was killed.
      */}}
      readinessProbe:
        httpGet: {path: {{ ternary "/ready?scope=router" "/ready" $isRouter | quote }}, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ ternary 6 3 $isRouter }}
      {{- with $settings.lingerSeconds }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ int . }}}
      {{- end }}
    {{- range $settings.extraContainers }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
