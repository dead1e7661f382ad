# One Hopper GPU and one RDMA device a worker, with the weights on a shared volume. IPC_LOCK needs a namespace whose Pod
# Security level is `privileged`.
model:
  name: deepseek-ai/DeepSeek-V2-Lite-Chat
  volume:
    persistentVolumeClaim: {claimName: weights, readOnly: true}
  path: DeepSeek-V2-Lite-Chat

flags:
  max-model-len: 32768

router:
  replicas: 2

workers:
  gpu: {enabled: true}
  rdma:
    enabled: true
    # The names that your device plugin and your NetworkAttachmentDefinition use.
    resource: rdma/hca
    networks: [roce]
  flags:
    # Fail rather than fall back to QUIC.
    transport: rdma
  resources:
    requests: {cpu: "4", memory: 48Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

decode:
  replicas: 2
