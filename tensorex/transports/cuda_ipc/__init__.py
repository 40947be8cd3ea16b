"""`cuda_ipc`: one copy from GPU to GPU on a host, through an IPC handle and an IPC event."""

from tensorex.transports.cuda_ipc.manager import CudaIpcTransport

__all__ = ["CudaIpcTransport"]
