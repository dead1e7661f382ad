# docs/deploy.md is the guide, and examples/ has complete files to start from.

# Objects are named RELEASE-baton-*. The first replaces `baton` in that, and the second all of it. Set them before the install.
nameOverride: ""
fullnameOverride: ""

image:
  # Where you pushed the images of deploy/Dockerfile.
  repository: baton
  # By default VERSION-cuda for workers with a GPU, and VERSION-cpu for the rest. A role may set its own `image`.
  tag: ""
  # sha256:..., which wins over the tag. The two images differ, so with GPUs give `workers.image` a digest of its own.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The account of routers and workers. It needs no rights, but a cloud may tie its own roles to it by annotations.
serviceAccount:
  create: false
  # By default the release's name if it is created, and otherwise the namespace's default account.
  name: ""
  annotations: {}

model:
  # A Hugging Face id, or s3://BUCKET/PREFIX. With `volume` it is only the model's name in the API.
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # Name a commit, or pods that start later may fetch other weights.
  revision: ""
  # Whether an init container downloads the weights. Without it a worker takes them from its peers if it can, and
  # `baton update` can reach the hub.
  downloadFirst: true
  # The Secret with a hub token, for gated and private models.
  tokenSecret: {name: "", key: token}
  # Any volume source that holds the model, such as `persistentVolumeClaim: {claimName: weights}`. Every pod mounts it
  # read-only, and nothing is downloaded.
  volume: {}
  # The model's folder within that volume.
  path: ""
  # Any text. Change it when the weights change while the values above do not, so that the new pods get work.
  version: ""

# The Secret with the key that clients must send, or with lines of `TENANT KEY`. Routers follow changes to it. Without
# one, the API is open to all who can reach it.
apiKeySecret: {name: "", key: api-key}
# A Secret with `tls.crt` and `tls.key`. The routers then serve HTTPS, and follow its renewals.
tlsSecret: ""

meshSecret:
  # The chart makes one random secret for each number, and keeps it while the number is listed. Pods prove the first
  # and accept all. To rotate, upgrade to [1, 2], then to [2, 1], then to [2].
  generations: [1]
  # A Secret of your own instead, with the key `secret`. Needed wherever Helm only renders, as under Argo CD.
  existingSecret: ""

# Flags for every role, without their dashes, as in `max-model-len: 8192`. Only those that all roles take belong here:
# max-model-len, peer-timeout, log-level, log-format and etcd-*. Any other stops the pods of a role that lacks it, and
# goes in the `flags` of `router`, `workers`, `prefill` or `decode`. There, `true` sets a switch.
flags: {}
# Variables for every role, such as OTEL_EXPORTER_OTLP_ENDPOINT. A value is text, or a map that becomes `valueFrom`.
env: {}

# Tokens that the checkpoint's MTP layer drafts ahead, up to 3. It is one value since both roles need it on, or both off.
numSpeculativeTokens: 0

# Where all workers keep KV pages that outlive them. Set `volume` or `s3.url`.
kvStore:
  # A volume source that every worker can write to, such as a ReadWriteMany claim.
  volume: {}
  # The size that the folder or the bucket is kept under, such as 500GiB. By default it is 100GiB at most.
  maxSize: ""
  s3:
    # s3://BUCKET[/PREFIX]
    url: ""
    # A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    secret: ""
    region: ""
    # The URL of a server other than Amazon's.
    endpoint: ""

# How long a pod that is told to stop may take to hand over its work. The grace period follows from it.
drainSeconds: 120
# Set this where the pods' first address is IPv6.
ipv6: false

# These go at the top, for routers and workers alike, or under a role: `image`, `envFrom`, `initContainers`,
# `extraContainers`, `volumes`, `volumeMounts`, `podLabels`, `podAnnotations`, `nodeSelector`, `tolerations`, `affinity` and
# `priorityClassName`. A role's maps are merged in, and its lists replace the others. Only a role takes
# `topologySpreadConstraints`, `runtimeClassName` and `serviceAccountName`.
router:
  # Applies at the install and whenever it changes. Otherwise an upgrade keeps the count that it finds.
  replicas: 1
  flags: {}
  env: {}
  # Requests may hold up to `max-request-memory`, by default 512MiB, so a memory limit should be 1Gi or more.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  startupSeconds: 300
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # How long a leaving router goes on accepting requests, while load balancers learn that it is leaving.
  lingerSeconds: 5

# What prefill, decode and encode share. Each may override any of it.
workers:
  flags: {}
  env: {}
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # For loading the weights and compiling kernels. The download comes before, and has no limit.
  startupSeconds: 1800
  # A surge needs a spare GPU. Without one, use {maxSurge: 0, maxUnavailable: 1} and two or more replicas.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A volume source for downloads, compiled kernels and digests. By default each pod starts with an empty one.
  cache: {}
  # With a size above 1, each replica is a group of ranks that have a GPU each: the larger of the tensor and expert
  # sizes, times the pipeline's. Its nodes are counted the same way. A group on one node is one pod. One on several is a
  # LeaderWorkerSet's replica, and needs that controller.
  tensorParallel: {size: 1, nodes: 1}
  pipelineParallel: {size: 1, nodes: 1}
  expertParallel: {size: 1, nodes: 1}
  # auto, static or dynamic, for a checkpoint that has static activation scales.
  activationScales: auto
  hostCache:
    # KV pages that each scheduler keeps in host memory. Add tokens x bytes a token to the memory request, for each
    # rank of a pod that is not the second or later of a tensor group or a pipeline.
    tokens: 0
    # Lifts the limit on locked memory, as `rdma.lockMemory` does.
    lockMemory: false
  gpu:
    enabled: false
    resource: nvidia.com/gpu
  rdma:
    enabled: false
    # What your RDMA or SR-IOV device plugin calls its devices.
    resource: rdma/hca
    # Multus networks to attach, by name.
    networks: []
    # Where a node has a NIC for each rail of its fabric, a pod takes a device and a network for each entry here, such as
    # {network: rail-0, resource: nvidia.com/rail_0}. An entry's resource is by default the one above.
    rails: []
    # Lifts the limit on locked memory with IPC_LOCK. Not needed where the container runtime sets no such limit.
    lockMemory: true

prefill:
  # With 0, decode workers compute prompts too.
  replicas: 1
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}

decode:
  replicas: 1
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}

# For a model that takes images. With no replica and no autoscaling the role is left out, and prefill workers encode.
encode:
  replicas: 0
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}
  tensorParallel: {size: 1, nodes: 1}
  pipelineParallel: {size: 1, nodes: 1}
  expertParallel: {size: 1, nodes: 1}

# For the roles with `autoscaling`. It needs KEDA, and a Prometheus that scrapes the routers.
keda:
  prometheusUrl: ""
  # The labels of this release's series. By default, those that `serviceMonitor` gives them.
  selector: ""
  # The name of a TriggerAuthentication, and its `authModes`, if Prometheus wants credentials.
  authentication: {name: "", modes: bearer}

etcd:
  # The servers of your own etcd. Without any, the chart runs one.
  urls: []
  # By default /baton/NAMESPACE/RELEASE.
  prefix: ""
  # A Secret with `ca.crt`, and one with `tls.crt` and `tls.key`. They may be the same.
  caSecret: ""
  clientSecret: ""
  user: ""
  passwordSecret: {name: "", key: password}
  bundled:
    image: registry.k8s.io/etcd:3.6.4-0
    resources:
      requests: {cpu: 100m, memory: 128Mi}
    nodeSelector: {}
    tolerations: []

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# Exposes the API. The status page, /status and /metrics stay inside the cluster.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# The same through the Gateway API.
httpRoute:
  enabled: false
  # The Gateways to attach to, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []
  # For a whole answer. 0s is no limit, and "" leaves it to the Gateway, whose own may cut long answers off.
  timeout: 0s
  annotations: {}

# Makes the routers an InferencePool, to which `httpRoute` then leads. It needs the Gateway API's inference extension.
inferencePool:
  enabled: false
  # The Service of an endpoint picker that you run. Versions of the extension before 1.6 require one.
  endpointPicker: {name: "", port: 9002, failureMode: FailOpen}

serviceMonitor:
  enabled: false
  interval: 15s
  # A Secret with one key for Prometheus to send. It is needed if `apiKeySecret` lists tenants, and is otherwise that.
  # Use a key of the first tenant, which sees the counts of all.
  apiKeySecret: {name: "", key: api-key}
  # With `tlsSecret`, how Prometheus checks the routers' certificate, such as `serverName: llm.example.com`.
  tlsConfig: {}
  labels: {}

networkPolicy:
  enabled: true
  # Who may reach the routers' HTTP port, as NetworkPolicy peers. Empty means anybody.
  clients: []
  # Who may reach every role's HTTP port, for /metrics. Empty means every pod, or none if `clients` is set.
  scrapers: []
  # NetworkPolicy egress rules, such as one for the S3 server. With any, pods reach only those, DNS, each other and the
  # bundled etcd. With none, the chart does not limit egress.
  egress: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
