# docker build -t checkpoint-engine .
# For a driver that is too old for CUDA 13, give a CUDA 12 base, EXTRAS=cuda12,service and torch's index for it.
ARG BASE=nvidia/cuda:13.0.1-base-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}

# torch brings its own CUDA libraries and NCCL. It is a layer apart, being large and seldom changed.
ARG TORCH="torch==2.13.0"
RUN pip install --no-cache-dir ${TORCH}

WORKDIR /opt/checkpoint-engine
COPY pyproject.toml README.md LICENSE ./
COPY checkpoint_engine checkpoint_engine
COPY examples examples
ARG EXTRAS=cuda13,service
RUN pip install --no-cache-dir ".[${EXTRAS}]"

ENTRYPOINT ["checkpoint-engine"]
CMD ["doctor"]
