# MSA-4B with a bank of 100M tokens, on GPUs of 80 GB: eight, and up to twenty under load. Never run.
# `msa plan --tokens 100M` fits the bank on one shard. Two leave room to grow, and halve each scan.
model:
  name: EverMind-AI/MSA-4B
  # Replace this with the commit that you have tested.
  revision: main
  dtype: bfloat16
  cache: {size: 50Gi}

catalog:
  kind: postgresql
  existingSecret: msa-catalog

gateway:
  replicas: 3
  resources:
    requests: {cpu: "2", memory: 2Gi}

# Each holds 29 GB of routing keys on its GPU, and 58 GB of pooled K/V in the host's page cache.
memory:
  shards: 2
  replicas: 2
  gpus: 1
  size: 150Gi
  requireSpread: true
  resources:
    requests: {cpu: "4", memory: 72Gi}
  tolerations: &gpu
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

prefill:
  gpus: 1
  autoscaling: {enabled: true}
  resources:
    requests: {cpu: "4", memory: 24Gi}
  tolerations: *gpu

decode:
  gpus: 1
  autoscaling: {enabled: true}
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations: *gpu

telemetry:
  serviceMonitor: true
  alerts: true
  dashboard: true
