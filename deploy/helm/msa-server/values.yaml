# For a parent chart's `condition`.
enabled: true
# Objects are named after the release, or after this. As a subchart, they are RELEASE-msa.
fullnameOverride: ""

image:
  # Build and push deploy/docker/*.Dockerfile. Roles with GPUs run TAG-cuda, and the others TAG-cpu.
  repository: msa-server
  # Default: the chart's appVersion.
  tag: ""
  # Such as sha256:…, to pin the CPU image and the CUDA one.
  digest: ""
  cudaDigest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A hub name, or a folder in the image or on the model cache. To change it while serving, see `nextModel`.
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  # A commit. A branch may move between two pods' starts, and the later pod is then refused.
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
  # What the OpenAI API calls it, in place of `name`.
  servedNames: []
  # auto differs between kinds of processor, and all nodes must agree.
  dtype: float32
  # full, or int8 or int4 on CPUs, where they decode several times faster.
  weights: full
  # A Secret with the key `token`, for a gated model.
  tokenSecret: ""
  # Mounted at /models. Without a claim, each new pod downloads the model.
  cache:
    existingClaim: ""
    # Or make a ReadWriteMany claim of this size.
    size: ""
    storageClass: ""
    # Kubernetes leaves a shared volume's owner as it is, whatever `fsGroup` says. Pods join this group, which should
    # be one that may write there. A pod that can't write there reads what it finds, and downloads the rest for itself.
    group: null

# With a name, this model gets prefill and decode pods of its own, for `msa model add`.
nextModel:
  name: ""
  revision: ""
  # Default: as in `model`.
  dtype: ""
  weights: ""
  # What is to differ from the values of `prefill` and `decode`.
  prefill: {}
  decode: {}

catalog:
  # sqlite, on a volume, for one gateway; or postgresql.
  kind: sqlite
  # For postgresql: a Secret whose key `url` is postgresql://USER:PASSWORD@HOST/DATABASE.
  existingSecret: ""
  # For sqlite.
  size: 10Gi
  storageClass: ""

serviceAccount:
  create: false
  # Default: the release's name if it is created, and else the namespace's default account.
  name: ""
  annotations: {}
  automount: false

# For every pod, the Jobs' too. Each role, `backup` and `hooks` take these as well: their lists are added to these,
# and their maps are merged over them.
common:
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # One without a `labelSelector` gets that of its own workload.
  topologySpreadConstraints: []
  # Spreads a workload's pods over zones, where possible.
  spreadOverZones: false
  priorityClassName: ""
  runtimeClassName: ""
  # Merged over what the restricted Pod Security level asks for. `null` removes a field.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  initContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  envFrom: []
  # Any flag as its MSA_* variable, or any other. A value is a string, a number, a boolean or {valueFrom: …}.
  env: {}

gateway:
  replicas: 1
  serviceType: ClusterIP
  serviceAnnotations: {}
  # It goes on serving this long, until the Service has stopped sending it connections.
  preStopSeconds: 5
  resources:
    requests: {cpu: "1", memory: 1Gi}

memory:
  shards: 1
  # Of each shard.
  replicas: 1
  gpus: 0
  rdmaDevices: 0
  # It can be raised, if the storage class allows expansion.
  size: 10Gi
  storageClass: ""
  # A shard's replicas go on different hosts: where possible, or with true always.
  requireSpread: false
  resources:
    requests: {cpu: "500m", memory: 1Gi}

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
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # The mean over the pods is kept at the target.
    metric: msa_saturation
    target: 700m
  # A node sizes its pools within its request of memory.
  resources:
    # It also holds the banks' encoders and rerankers.
    requests: {cpu: "2", memory: 6Gi}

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
    metric: msa_saturation
    target: 700m
  resources:
    requests: {cpu: "2", memory: 4Gi}

# The autoscalers are HorizontalPodAutoscalers, which need an adapter that serves Prometheus metrics as custom metrics.
# With the address of a Prometheus that scrapes `telemetry.serviceMonitor`, they are KEDA's ScaledObjects instead.
keda:
  prometheusAddress: ""
  # The name of a TriggerAuthentication.
  authentication: ""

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

# Secrets that aren't given are made in the cluster by a Job, once, and kept.
auth:
  # With the key `admin-key`, of 16 characters or more.
  existingSecret: ""
  # More API keys, whose secrets are yours. All but `secret` is as in `msa key create`:
  #   - {name: team-a, secret: {name: team-a, key: api-key}, grants: ["write:team-a"], rate: 20,
  #      tokenQuota: 5M, quotaPeriod: day, storageQuota: 10GB, expires: "2028-01-31", filter: {team: a}}
  keys: []
tls:
  # A kubernetes.io/tls Secret for the gateway's gRPC and HTTP ports. Without one they are plain text.
  gatewaySecret: ""
  # With tls.crt, tls.key and ca.crt, for the name msa-node, as both server and client.
  nodeSecret: ""

# To the HTTP port. Most controllers need annotations to stream responses and to take large uploads.
ingress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []
  # As in an Ingress.
  tls: []
# Gateway API routes, to the HTTP port and to the gRPC port.
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  annotations: {}
grpcRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  annotations: {}

# `msa backup`, on a schedule.
backup:
  enabled: false
  schedule: "0 3 * * *"
  # s3://BUCKET/PREFIX, with the AWS_* variables in `env` or `envFrom`; or else a claim to write to.
  destination: ""
  existingClaim: ""
  keep: 7
  # With `tls.gatewaySecret`: a name of the gateway that its certificate has, as HOST:PORT, and that Secret's key
  # with the authority. Empty trusts the public authorities.
  server: ""
  authorityKey: ca.crt
  resources:
    requests: {cpu: 500m, memory: 1Gi}

# The Jobs that run before an install or an upgrade.
hooks:
  resources:
    requests: {cpu: 100m, memory: 256Mi}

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
