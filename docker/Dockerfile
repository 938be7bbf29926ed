FROM python:3.11-slim-bookworm

# Which build of torch: cpu, or a CUDA one such as cu130.
ARG TORCH=cpu
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/${TORCH}" \
    torch==2.14.1 torchvision==0.29.1

COPY . /src
RUN pip install --no-cache-dir /src \
    && useradd --create-home --uid 1000 fedcmi \
    && install -d -o fedcmi /ledgers

USER 1000
WORKDIR /home/fedcmi
# Without this file, `ray start` asks the cloud providers' metadata addresses where it runs.
RUN echo 'provider: {type: local}' > ray_bootstrap_config.yaml
ENV FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1 \
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 \
    RAY_USAGE_STATS_ENABLED=0

CMD ["fedcmi", "run", "--out", "/ledgers/quickstart"]
