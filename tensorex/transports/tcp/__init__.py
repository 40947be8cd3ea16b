"""`tcp`: persistent data connections, with vectored I/O straight between socket and tensor."""

from tensorex.transports.tcp.manager import TcpTransport

__all__ = ["TcpTransport"]
