# One Hopper GPU a worker, with KV pages over the pod network. Each worker downloads the weights.
model:
  name: deepseek-ai/DeepSeek-V2-Lite-Chat
  # kubectl create secret generic hub --from-literal=token=hf_...
  tokenSecret: {name: hub}

flags:
  max-model-len: 32768

router:
  replicas: 2

workers:
  gpu: {enabled: true}
  # QUIC moves pages with the CPU, on up to eight cores.
  resources:
    requests: {cpu: "8", memory: 48Gi, ephemeral-storage: 40Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

decode:
  replicas: 2
