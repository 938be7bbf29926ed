# One container that simulates a study: STUDY=audit docker compose -f compose.simulation.yml up
name: fedcmi-simulation

services:
  study:
    build: { context: .., dockerfile: docker/Dockerfile, args: { TORCH: "${TORCH:-cpu}" } }
    command: [fedcmi, run, "${STUDY:-quickstart}", --out, /ledgers/study]
    init: true
    shm_size: 2gb # Ray's object store
    volumes: [ledgers:/ledgers]

volumes:
  ledgers:
