#!/bin/sh
# Writes a certificate for the SuperLink and its proxy, and four nodes' keys: make_keys.sh FOLDER [IP]
set -eu
mkdir -p "$1" && cd "$1"
openssl req -x509 -newkey rsa:3072 -nodes -days 365 -keyout server.key -out server.pem -subj /CN=fedcmi \
  -addext "subjectAltName=DNS:proxy,DNS:superlink,DNS:localhost,IP:127.0.0.1,IP:${2:-0.0.0.0}"
for node in 0 1 2 3; do ssh-keygen -q -t ecdsa -b 384 -N "" -f "node-$node"; done
