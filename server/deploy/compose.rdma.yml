# Moves the demo's tensors over this host's RDMA device:
#   docker compose -f docker-compose.yml -f server/deploy/compose.rdma.yml up
# RoCE needs the host's network, so each worker takes a port of its own on the host's loopback.

x-rdma: &rdma
  network_mode: host
  devices: [/dev/infiniband]
  ulimits:
    memlock: -1

x-environment: &environment
  TENSOREX_TRANSPORTS: rdma # on one network they would otherwise share memory
  TENSOREX_PEERS: node:0=127.0.0.1:7001,node:1=127.0.0.1:7002,node:2=127.0.0.1:7003
  RDMA_DEVICE: # these are passed on if they are set
  NCCL_IB_HCA:
  NCCL_IB_GID_INDEX:
  NCCL_IB_TC:
  NCCL_IB_SL:

services:
  worker-0:
    <<: *rdma
    environment: { <<: *environment, TENSOREX_LISTEN: "127.0.0.1:7001" }
  worker-1:
    <<: *rdma
    environment: { <<: *environment, TENSOREX_LISTEN: "127.0.0.1:7002" }
  worker-2:
    <<: *rdma
    environment: { <<: *environment, TENSOREX_LISTEN: "127.0.0.1:7003" }

  client-0:
    <<: *rdma
    environment: *environment
    command: python ring.py 127.0.0.1:7001
  client-1:
    <<: *rdma
    environment: *environment
    command: python ring.py 127.0.0.1:7002
  client-2:
    <<: *rdma
    environment: *environment
    command: python ring.py 127.0.0.1:7003
