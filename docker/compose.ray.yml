# A Ray head, its workers, and a study that uses them all.
name: fedcmi-ray

x-host: &host
  build: { context: .., dockerfile: docker/Dockerfile, args: { TORCH: "${TORCH:-cpu}" } }
  init: true
  shm_size: 2gb
  # Ray asks for 30% of the memory, and uses the disk instead if that is more than shm_size.
  environment:
    RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES: "2000000000"
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: "${RAY_AUTH_TOKEN:?set it to the output of openssl rand -hex 32}"
  healthcheck:
    test: [CMD, test, -S, /tmp/ray/session_latest/sockets/raylet]
    interval: 5s
    retries: 24

services:
  head:
    <<: *host
    command: [ray, start, --head, --port=6379, --num-cpus=0, --include-dashboard=false, --block]

  worker:
    <<: *host
    command: [ray, start, --address=head:6379, "--num-cpus=${CPUS:-2}", --block]
    scale: 2
    depends_on:
      head: { condition: service_healthy }

  study:
    <<: *host
    # A Ray driver needs a Ray node beside it. Flower counts the workers once, so they come first.
    command:
      - sh
      - -c
      - ray start --address=head:6379 --num-cpus=0 && exec fedcmi run "$$0" --ray-address head:6379
      - ${STUDY:-quickstart}
    volumes: [ledgers:/ledgers]
    depends_on:
      worker: { condition: service_healthy }

volumes:
  ledgers:
