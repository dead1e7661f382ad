# Added to deepseek-v32.yaml: the same model on two nodes, one for each role, with a NIC and a network for each rail.
workers:
  rdma:
    networks: []
    # The names that your NetworkAttachmentDefinitions and your device plugin use. Give each rail a subnet of its own.
    rails:
      - {network: rail-0, resource: nvidia.com/rail_0}
      - {network: rail-1, resource: nvidia.com/rail_1}
      - {network: rail-2, resource: nvidia.com/rail_2}
      - {network: rail-3, resource: nvidia.com/rail_3}
      - {network: rail-4, resource: nvidia.com/rail_4}
      - {network: rail-5, resource: nvidia.com/rail_5}
      - {network: rail-6, resource: nvidia.com/rail_6}
      - {network: rail-7, resource: nvidia.com/rail_7}
  flags:
    # Fail rather than fall back to QUIC.
    transport: rdma

decode:
  replicas: 1
  # For the quickest streams. Without it the ranks keep sequences of their own, so eight times as many tokens fit.
  tensorParallel: {size: 8}
  expertParallel: {size: 1, nodes: 1}
