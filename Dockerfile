FROM python:3.11-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
WORKDIR /src
RUN python -m venv /opt/kvrelay
# PyTorch's index of CPU builds makes the image several GB smaller than the default build does.
ARG TORCH_INDEX_URL=
COPY constraints.txt .
RUN /opt/kvrelay/bin/pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url $TORCH_INDEX_URL} \
    "$(grep '^torch==' constraints.txt)"
ARG EXTRAS=mistral,otel,s3,tiktoken,valkey
COPY . .
RUN /opt/kvrelay/bin/pip install --no-cache-dir -c constraints.txt ".[$EXTRAS]"

FROM python:3.11-slim AS runtime
# A new volume takes the owner and mode of the folder that it covers.
RUN useradd --uid 10001 --create-home kvrelay \
    && install -d -o kvrelay -g kvrelay -m 700 /data/models /data/kv /data/run
COPY --from=build /opt/kvrelay /opt/kvrelay
# NIXL's wheel has an RDMA provider only for Mellanox cards. Debian has the other makers' too.
COPY scripts/rdma-providers /opt/scripts/
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && bash /opt/scripts/rdma-providers /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH \
    HF_HOME=/data/models \
    KVRELAY_RUNTIME_DIR=/data/run \
    KVRELAY_HOST=0.0.0.0
USER 10001
WORKDIR /home/kvrelay
EXPOSE 8000 8100
ENTRYPOINT ["kvrelay"]
CMD ["--help"]

# For GPUs: `docker build --target cuda`. torch's default build brings CUDA's libraries and Triton,
# and the NVIDIA Container Toolkit brings the driver.
FROM runtime AS cuda
USER root
# Triton compiles a launcher in C for its kernels when they are first used.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN python -c "import torch, triton; assert torch.version.cuda, 'TORCH_INDEX_URL gave a CPU build'"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/data/models/triton \
    XDG_CACHE_HOME=/data/models/cache
USER 10001

# The last stage is what a build without a target gives.
FROM runtime
