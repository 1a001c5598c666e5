# The chart's default model on CPUs, with one gateway on SQLite. Any one node may fail.
# It asks for 10 cores and 23 GiB.
memory:
  shards: 1
  replicas: 2
prefill:
  replicas: 2
  resources:
    requests: {cpu: "2", memory: 6Gi}
    limits: {memory: 6Gi}
decode:
  replicas: 2
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 4Gi}
