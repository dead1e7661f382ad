# DeepSeek-V3.2 in FP8 on nodes of eight 141 GB Hopper GPUs: prefill in groups of 8 ranks on one node, and decode in groups
# of 16 on two. It needs the LeaderWorkerSet controller, and a namespace whose Pod Security level is `privileged`.
# That is five nodes on one RDMA network. Add two-nodes.yaml for two, with a network for each rail.
# These values have never run on such nodes. `baton plan` shows what a rank holds with another card or size.
model:
  name: deepseek-ai/DeepSeek-V3.2
  volume:
    persistentVolumeClaim: {claimName: weights, readOnly: true}
  path: DeepSeek-V3.2

numSpeculativeTokens: 1

flags:
  max-model-len: 131072

router:
  replicas: 2

workers:
  gpu: {enabled: true}
  rdma:
    enabled: true
    resource: rdma/hca
    networks: [roce]
  flags:
    kv-cache-dtype: fp8
  env:
    # NCCL meets over the pod network, whatever other interfaces Multus adds.
    NCCL_SOCKET_IFNAME: eth0
    # How the names of the fabric's NICs begin. If the pod sees others, such as one for storage, list the right ones as in
    # "=mlx5_0,mlx5_1", and give the flag rdma-device the same list.
    NCCL_IB_HCA: mlx5
  # Keeps the weights' digests, which otherwise take a reading of every file at each start.
  cache:
    persistentVolumeClaim: {claimName: baton-cache}
  startupSeconds: 3600
  # A surge would need a whole group's nodes to spare.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  resources:
    requests: {cpu: "64", memory: 256Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

prefill:
  expertParallel: {size: 8}
  # About 50 GB a rank.
  hostCache: {tokens: 1000000}
  resources:
    requests: {memory: 640Gi}

decode:
  replicas: 2
  expertParallel: {size: 16, nodes: 2}
  flags: {enable-eplb: true}
