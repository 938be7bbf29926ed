# A SuperLink and four SuperNodes, each of which sees only its own file.
# There is no TLS, and whoever reaches port 8000 can run code in every container.
name: fedcmi-nodes

x-image: &image
  build: { context: .., dockerfile: docker/Dockerfile, args: { TORCH: "${TORCH:-cpu}" } }
  init: true

services:
  superlink:
    <<: *image
    command: [flower-superlink, --insecure, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: [ledgers:/ledgers]

  node-0:
    <<: *image
    command:
      [flower-supernode, --insecure, --superlink, "superlink:8000", --port, "9100",
       --node-config, 'data="/data/node-0.npz"']
    volumes: [./data/node-0.npz:/data/node-0.npz:ro]
    depends_on: [superlink]

  node-1:
    <<: *image
    command:
      [flower-supernode, --insecure, --superlink, "superlink:8000", --port, "9101",
       --node-config, 'data="/data/node-1.npz"']
    volumes: [./data/node-1.npz:/data/node-1.npz:ro]
    depends_on: [superlink]

  node-2:
    <<: *image
    command:
      [flower-supernode, --insecure, --superlink, "superlink:8000", --port, "9102",
       --node-config, 'data="/data/node-2.npz"']
    volumes: [./data/node-2.npz:/data/node-2.npz:ro]
    depends_on: [superlink]

  node-3:
    <<: *image
    command:
      [flower-supernode, --insecure, --superlink, "superlink:8000", --port, "9103",
       --node-config, 'data="/data/node-3.npz"']
    volumes: [./data/node-3.npz:/data/node-3.npz:ro]
    depends_on: [superlink]

volumes:
  ledgers:
