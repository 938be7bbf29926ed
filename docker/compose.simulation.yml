# One container that simulates a study: STUDY=audit docker compose -f compose.simulation.yml up
name: fedcmi-simulation

services:
  study:
    build: { context: .., dockerfile: docker/Dockerfile, args: { TORCH: "${TORCH:-cpu}" } }
    command: [fedcmi, run, "${STUDY:-quickstart}"]
    init: true
    shm_size: 2gb
    # Ray asks for 30% of the memory, and uses the disk instead if that is more than shm_size.
    environment: { RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES: "2000000000" }
    volumes: [ledgers:/ledgers]

volumes:
  ledgers:
