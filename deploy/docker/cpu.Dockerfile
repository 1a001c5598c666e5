# From the repository's root: docker build -f deploy/docker/cpu.Dockerfile .
FROM python:3.11-slim AS build
# For the CPU kernels, which use torch's own OpenMP library when they run.
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/msa
ENV PATH=/opt/msa/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# PyPI's torch brings several GB of CUDA.
RUN pip install -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
RUN pip install -c constraints.txt '.[kubernetes,nixl,parquet,postgres,redis,s3,tracing]'

FROM python:3.11-slim
RUN groupadd --gid 10001 msa && useradd --uid 10001 --gid msa --create-home msa \
    && install --directory --owner msa --group msa /data /models
COPY --from=build /opt/msa /opt/msa
ENV PATH=/opt/msa/bin:$PATH HF_HOME=/models/hub MSA_CACHE_DIR=/models/msa XDG_DATA_HOME=/models PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 50051 8000 9090
ENTRYPOINT ["msa"]
