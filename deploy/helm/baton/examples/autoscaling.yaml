# Add this to another example for a public, monitored and autoscaled mesh. It needs KEDA and the Prometheus operator.

# kubectl create secret generic api --from-literal=api-key="$(openssl rand -hex 32)"
apiKeySecret: {name: api}

ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-example-com

serviceMonitor:
  enabled: true

keda:
  prometheusUrl: http://prometheus-operated.monitoring:9090

router:
  replicas: 2
  flags:
    ttft-target: 2s
    itl-target: 50ms

prefill:
  autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 4}

decode:
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8}
