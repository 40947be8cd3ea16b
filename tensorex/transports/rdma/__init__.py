"""`rdma`: one-sided READs and WRITEs on reliable connections, through pyverbs."""

from tensorex.transports.rdma.manager import RdmaTransport

__all__ = ["RdmaTransport"]
