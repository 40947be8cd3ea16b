"""`rdma`: one-sided READs and WRITEs on reliable connections, through pyverbs.

`manager` reads values with `reads`, and `wire/` carries frames. Both use the memory that
`registration/` and `gpu/` register with the devices in `device/`.
"""

from tensorex.transports.rdma.manager import RdmaTransport

__all__ = ["RdmaTransport"]
