image:
  # Build and push deploy/docker/*.Dockerfile. Roles with GPUs run TAG-cuda, and the others TAG-cpu.
  repository: msa-server
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A hub name, or a folder in the image or on the model cache.
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  # A commit. A branch may move between two pods' starts, and the later pod is then refused.
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
  # auto differs between kinds of processor, and all nodes must agree.
  dtype: float32
  # full, or int8 on CPUs, where it decodes several times faster.
  weights: full
  # A Secret with the key `token`, for a gated model.
  tokenSecret: ""
  # Mounted at /models. Without a claim, each new pod downloads the model.
  cache:
    existingClaim: ""
    # Or make a ReadWriteMany claim of this size.
    size: ""
    storageClass: ""

catalog:
  # sqlite, on a volume, for one gateway; or postgresql.
  kind: sqlite
  # For postgresql: a Secret whose key `url` is postgresql://USER:PASSWORD@HOST/DATABASE.
  existingSecret: ""
  # For sqlite.
  size: 10Gi
  storageClass: ""

# Every role takes `resources`, `nodeSelector`, `tolerations`, and in `env` any flag as its MSA_* variable.
gateway:
  replicas: 1
  serviceType: ClusterIP
  # It goes on serving this long, until the Service has stopped sending it connections.
  preStopSeconds: 5
  resources:
    requests: {cpu: "1", memory: 1Gi}
  env: {}
  nodeSelector: {}
  tolerations: []

memory:
  shards: 1
  # Of each shard.
  replicas: 1
  gpus: 0
  rdmaDevices: 0
  size: 10Gi
  storageClass: ""
  # A shard's replicas go on different hosts: where possible, or with true always.
  requireSpread: false
  resources:
    requests: {cpu: "500m", memory: 1Gi}
  env: {}
  nodeSelector: {}
  tolerations: []

prefill:
  replicas: 1
  # Both are for each pod.
  gpus: 0
  rdmaDevices: 0
  # A node has tensorParallel times pipelineParallel processes. With GPUs, each takes one.
  tensorParallel: 1
  pipelineParallel: 1
  # The pods that they are spread over. More than one makes a LeaderWorkerSet, and needs its controller (0.6 or later).
  hosts: 1
  # Both autoscalers need an adapter that serves Prometheus metrics as custom metrics.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # msa_num_requests_waiting, for each pod.
    target: "2"
  resources:
    # It also holds the banks' encoders and rerankers.
    requests: {cpu: "2", memory: 6Gi}
  env: {}
  nodeSelector: {}
  tolerations: []

decode:
  replicas: 1
  gpus: 0
  rdmaDevices: 0
  # They needn't be prefill's.
  tensorParallel: 1
  pipelineParallel: 1
  hosts: 1
  # It also runs short prompts itself, and holds the banks' encoders.
  bothRoles: false
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # msa_kv_cache_usage_perc, for each pod.
    target: 700m
  resources:
    requests: {cpu: "2", memory: 4Gi}
  env: {}
  nodeSelector: {}
  tolerations: []

gpuResource: nvidia.com/gpu
# As your RDMA device plugin names it. The container runtime must set no limit on locked memory.
rdmaResource: rdma/ib

# All traffic between pods is encrypted, unless one of these asks for what can't be.
transport:
  # auto, grpc, or nixl: over RDMA or TCP, in clear.
  kv: auto
  # Lets the ranks of a node with several `hosts` exchange tensors in clear.
  cleartextRanks: false

lifecycle:
  # For downloading and loading a model, or reading a shard.
  startupSeconds: 1800
  # For running requests, after SIGTERM.
  drainSeconds: 60
  # Between one pod's readiness and the next one's restart: for DNS to tell the gateways, and a replica to catch up.
  minReadySeconds: 45

# Secrets that aren't given are generated at the first install, and kept.
auth:
  # With the key `admin-key`, of 16 characters or more.
  existingSecret: ""
tls:
  # A kubernetes.io/tls Secret for the gateway's gRPC and HTTP ports. Without one they are plain text.
  gatewaySecret: ""
  # With tls.crt, tls.key and ca.crt, for the name msa-node, as both server and client.
  nodeSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers. An empty list lets in anybody.
  clients: []
  monitoring: []

telemetry:
  logLevel: info
  # An OTLP/HTTP collector for traces.
  otlpEndpoint: ""
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar finds.
  dashboard: false
  # For those three.
  labels: {}
