# MSA-4B with a bank of 100M tokens, on GPUs of 80 GB: eight, and up to twenty under load. Never run.
# From `msa plan --tokens 100M --documents 962k --replicas 2`: the paper's bank has 2.04M chunks, which need two shards.
# MSA-4B fits one GPU. For a model that doesn't, `msa plan` gives each role's tensorParallel, and `gpus` must equal it.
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

# Each holds 38 GB of routing keys on its GPU, and 75 GB of pooled K/V in the host's page cache.
memory:
  shards: 2
  replicas: 2
  gpus: 1
  size: 200Gi
  requireSpread: true
  resources:
    requests: {cpu: "4", memory: 88Gi}
  tolerations: &gpu
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

prefill:
  gpus: 1
  tensorParallel: 1
  autoscaling: {enabled: true}
  resources:
    requests: {cpu: "4", memory: 24Gi}
  tolerations: *gpu

decode:
  gpus: 1
  tensorParallel: 1
  autoscaling: {enabled: true}
  resources:
    requests: {cpu: "4", memory: 32Gi}
  tolerations: *gpu

telemetry:
  serviceMonitor: true
  alerts: true
  dashboard: true
