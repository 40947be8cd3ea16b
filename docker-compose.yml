# Three worker daemons, and a client of each that passes tensors on and checks them.
# docs/compose.md is the guide.
name: tensorex

x-container: &container
  image: tensorex-demo
  pull_policy: never
  # The first to start writes a random token here, and the others read it.
  volumes: ["token:/home/tensorex/.config/tensorex"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true

x-worker: &worker
  <<: *container
  stop_grace_period: 15s # above `linger`, so that the flush is not cut short
  healthcheck:
    test: [CMD, python, healthcheck.py]
    interval: 5s
    timeout: 5s
    start_period: 30s

x-worker-environment: &worker-environment
  TENSOREX_LISTEN: 0.0.0.0:7001
  TENSOREX_PEERS: node:0=worker-0:7001,node:1=worker-1:7001,node:2=worker-2:7001
  TENSOREX_MEMORY: 256MiB
  TENSOREX_TRANSPORTS: tcp # containers with networks of their own share no memory

x-client: &client
  <<: *container
  depends_on:
    worker-0: { condition: service_healthy }
    worker-1: { condition: service_healthy }
    worker-2: { condition: service_healthy }

services:
  worker-0:
    <<: *worker
    # This service builds the image that all of them run.
    pull_policy: build
    build:
      context: .
      dockerfile: server/Dockerfile
      args:
        BASE: ${BASE_IMAGE:-debian:12-slim}
    command: tensorex serve node:0
    environment: *worker-environment
  worker-1:
    <<: *worker
    command: tensorex serve node:1
    environment: *worker-environment
  worker-2:
    <<: *worker
    command: tensorex serve node:2
    environment: *worker-environment

  client-0:
    <<: *client
    command: python ring.py worker-0:7001
  client-1:
    <<: *client
    command: python ring.py worker-1:7001
  client-2:
    <<: *client
    command: python ring.py worker-2:7001

volumes:
  token:
