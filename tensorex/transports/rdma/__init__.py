"""`rdma`: one-sided READs and WRITEs on reliable connections, through pyverbs.

`manager` reads values over `paths/`, and `wire/` carries frames. Both use the memory that
`registration/` and `gpu/` register with the devices in `device/`, of which `host` knows the best.
"""

from tensorex.transports.rdma.transport import RdmaTransport

__all__ = ["RdmaTransport"]
