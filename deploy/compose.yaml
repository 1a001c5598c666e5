# A container for each role, on CPUs: docker compose -f deploy/compose.yaml up
# The page is then at http://127.0.0.1:8000. There are no keys, so the ports are published on loopback only.
name: msa

x-role: &role
  build: {context: .., dockerfile: deploy/docker/cpu.Dockerfile}
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9090/ready')"]
    start_period: 30m

x-environment: &environment
  MSA_HOST: 0.0.0.0
  MSA_GRPC_PORT: "50051"
  MSA_METRICS_PORT: "9090"
  MSA_INSECURE: "true"
  MSA_MODEL: ${MSA_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}

services:
  gateway:
    <<: *role
    command: [gateway, --data=/data, --http-port=8000, "--nodes=dns://memory:50051,dns://prefill:50051,dns://decode:50051"]
    environment: *environment
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    volumes: ["catalog:/data", "models:/models"]
  memory:
    <<: *role
    command: [node, memory, --data=/data]
    environment: *environment
    volumes: ["shards:/data"]
  # These two take `--scale`.
  prefill:
    <<: *role
    command: [node, prefill]
    environment: *environment
    volumes: ["models:/models"]
  decode:
    <<: *role
    command: [node, decode]
    environment: *environment
    volumes: ["models:/models"]

volumes:
  catalog:
  models:
  shards:
