# Lands the demo's tensors on a GPU. It needs the NVIDIA Container Toolkit:
#   docker compose -f docker-compose.yml -f server/deploy/compose.gpu.yml up

x-gpu: &gpu
  image: tensorex-demo-gpu
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

x-client: &client
  <<: *gpu
  environment:
    RING_DEVICE: cuda:0

services:
  worker-0:
    <<: *gpu
    build:
      args:
        PACKAGES: cupy-cuda${CUDA_MAJOR:-12}x[ctk]>=14 # `ctk` brings the CUDA libraries
  worker-1: *gpu
  worker-2: *gpu
  client-0: *client
  client-1: *client
  client-2: *client
