# The deployment of docs/deployment.md: a SuperLink behind a proxy, and four SuperNodes. Each node
# sees only its own file and the proxy, and keeps its secret and its log on a volume.
name: fedcmi-nodes

x-image: &image
  build: { context: .., dockerfile: docker/Dockerfile, args: { TORCH: "${TORCH:-cpu}" } }
  init: true

x-node: &node
  <<: *image
  networks: [sites]
  depends_on: [proxy]
  restart: on-failure  # until its key is registered

services:
  superlink:
    <<: *image
    command:
      [flower-superlink, --host, 0.0.0.0, --port, "8000", --ssl-ca-certfile, /keys/server.pem,
       --ssl-certfile, /keys/server.pem, --ssl-keyfile, /keys/server.key, --enable-supernode-auth,
       --database, /ledgers/superlink.db]
    networks: [coordinator]
    ports: ["127.0.0.1:8000:8000"]  # whoever reaches this can run code in every container
    volumes:
      - ./keys/server.pem:/keys/server.pem:ro
      - ./keys/server.key:/keys/server.key:ro
      - ledgers:/ledgers

  proxy:
    image: nginx:stable
    networks: [coordinator, sites]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
      - ./keys/server.pem:/keys/server.pem:ro
      - ./keys/server.key:/keys/server.key:ro
    depends_on: [superlink]

  node-0:
    <<: *node
    command:
      [flower-supernode, --superlink, "proxy:8443", --root-certificates, /keys/server.pem,
       --auth-supernode-private-key, /keys/node-0, --port, "9100",
       --node-config, 'data="/data/node-0.npz"']
    volumes:
      - ./data/node-0.npz:/data/node-0.npz:ro
      - ./keys/node-0:/keys/node-0:ro
      - ./keys/server.pem:/keys/server.pem:ro
      - node-0:/home/fedcmi

  node-1:
    <<: *node
    command:
      [flower-supernode, --superlink, "proxy:8443", --root-certificates, /keys/server.pem,
       --auth-supernode-private-key, /keys/node-1, --port, "9101",
       --node-config, 'data="/data/node-1.npz"']
    volumes:
      - ./data/node-1.npz:/data/node-1.npz:ro
      - ./keys/node-1:/keys/node-1:ro
      - ./keys/server.pem:/keys/server.pem:ro
      - node-1:/home/fedcmi

  node-2:
    <<: *node
    command:
      [flower-supernode, --superlink, "proxy:8443", --root-certificates, /keys/server.pem,
       --auth-supernode-private-key, /keys/node-2, --port, "9102",
       --node-config, 'data="/data/node-2.npz"']
    volumes:
      - ./data/node-2.npz:/data/node-2.npz:ro
      - ./keys/node-2:/keys/node-2:ro
      - ./keys/server.pem:/keys/server.pem:ro
      - node-2:/home/fedcmi

  node-3:
    <<: *node
    command:
      [flower-supernode, --superlink, "proxy:8443", --root-certificates, /keys/server.pem,
       --auth-supernode-private-key, /keys/node-3, --port, "9103",
       --node-config, 'data="/data/node-3.npz"']
    volumes:
      - ./data/node-3.npz:/data/node-3.npz:ro
      - ./keys/node-3:/keys/node-3:ro
      - ./keys/server.pem:/keys/server.pem:ro
      - node-3:/home/fedcmi

networks: { coordinator: {}, sites: {} }
volumes: { ledgers: {}, node-0: {}, node-1: {}, node-2: {}, node-3: {} }
