# From the repository's root: docker build -f deploy/docker/cuda.Dockerfile .
# Its major version must be that of the CUDA that constraints.txt's torch was built for.
ARG CUDA=13.0.1
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-dev python3-venv
RUN python3 -m venv /opt/msa
ENV PATH=/opt/msa/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# It brings Triton, and comes before the source so that the layer is kept.
RUN pip install -c constraints.txt torch
COPY . .
RUN pip install -c constraints.txt '.[kubernetes,nixl,parquet,postgres,redis,s3,tracing]'

# torch's wheels bring their own CUDA libraries. Triton compiles a launcher in C when it first runs.
FROM nvidia/cuda:${CUDA}-base-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 python3-dev gcc \
    && rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 10001 msa && useradd --uid 10001 --gid msa --create-home msa \
    && install --directory --owner msa --group msa /data /models
COPY --from=build /opt/msa /opt/msa
ENV PATH=/opt/msa/bin:$PATH HF_HOME=/models/hub MSA_CACHE_DIR=/models/msa XDG_DATA_HOME=/models PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 50051 8000 9090
ENTRYPOINT ["msa"]
