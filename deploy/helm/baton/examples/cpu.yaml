# The default model on any cluster. Each worker downloads its 270 MB.
workers:
  flags:
    threads: 2
    kv-cache-tokens: 32768
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {memory: 4Gi}
