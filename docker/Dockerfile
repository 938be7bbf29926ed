# Any Debian image whose `pip` is that of Python 3.11 or later.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# Which build of torch: cpu, or a CUDA one such as cu130.
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH}
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX}" torch==2.14.1 torchvision==0.29.1

ARG EXTRAS=privacy
COPY . /src
RUN pip install --no-cache-dir "/src[${EXTRAS}]" \
    && useradd --create-home --uid 1000 fedcmi \
    && install -d -o fedcmi /ledgers

USER 1000
# Without this file, `ray start` asks the cloud providers' metadata addresses where it runs.
RUN echo 'provider: {type: local}' > /home/fedcmi/ray_bootstrap_config.yaml
ENV FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1 \
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 \
    RAY_USAGE_STATS_ENABLED=0

# So that each study's ledger goes to /ledgers/NAME.
WORKDIR /
CMD ["fedcmi", "run"]
