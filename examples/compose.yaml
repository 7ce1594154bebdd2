# vLLM, with checkpoint-engine beside it as a service.
#
#   MODELS=/data/models docker compose -f examples/compose.yaml up --build
#
# Then drive it as docs/service.md shows, with `docker compose exec` or from another container of this network.
services:
  engine:
    # The engine's workers need this package too.
    build:
      context: ..
      dockerfile_inline: |
        FROM vllm/vllm-openai:v0.32.0
        COPY . /opt/checkpoint-engine
        RUN python3 -m pip install --no-cache-dir "/opt/checkpoint-engine[cuda13]"
    command:
      - /models/${MODEL:-base}
      - --load-format=checkpoint_engine # Requests wait until the first update.
      - --gpu-memory-utilization=0.85 # The rest is room for the ring of buckets.
      - --host=127.0.0.1 # Its development routes are open to anyone who can reach it: put a proxy in front.
      - --port=19730
      - --worker-extension-cls=checkpoint_engine.worker.VllmColocateWorkerExtension
    environment:
      VLLM_SERVER_DEV_MODE: "1"
    ipc: shareable
    shm_size: 16gb
    volumes: &models
      - ${MODELS:?the folder of your models}:/models:ro
    deploy: &gpus
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  weights:
    build: ..
    command: [serve, --allow-dir=/models]
    ipc: service:engine # CUDA IPC needs both the IPC and the PID namespace shared.
    pid: service:engine
    network_mode: service:engine # Abstract sockets belong to a network namespace. Or set PS_SOCKET_DIR.
    ulimits:
      memlock: -1
    volumes: *models
    deploy: *gpus
