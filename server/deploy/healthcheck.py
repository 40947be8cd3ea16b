"""Exits with 0 if the worker on this host at TENSOREX_LISTEN's port says that it is serving.

It needs no token and does not speak TLS. It leaves tensorex unimported, so that it starts quickly.
"""

import os
import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

port = os.environ["TENSOREX_LISTEN"].rpartition(":")[2]
# Docker may give every container a proxy, and that cannot reach this one's loopback.
with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        status = HealthStub(channel).Check(HealthCheckRequest(), timeout=3).status
    except grpc.RpcError as error:
        sys.exit(error.details())
print(HealthCheckResponse.ServingStatus.Name(status))
sys.exit(status != HealthCheckResponse.SERVING)
