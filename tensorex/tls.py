"""One certificate, with which a node both calls and answers, for gRPC and for `tcp`."""

from __future__ import annotations

import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from tensorex.errors import InvalidArgumentError


class Tls:
    def __init__(self, cert: Path, key: Path, ca: Path, name: str | None) -> None:
        """`name` is what every worker's certificate must bear, in place of its host."""
        self.name = name
        self.calling = _context(ssl.PROTOCOL_TLS_CLIENT, cert, key, ca)
        self.answering = _context(ssl.PROTOCOL_TLS_SERVER, cert, key, ca)
        self.answering.num_tickets = 0  # no connection is resumed
        chain, secret, roots = cert.read_bytes(), key.read_bytes(), ca.read_bytes()
        self.grpc_calling = grpc.ssl_channel_credentials(roots, secret, chain)
        self.grpc_answering = grpc.ssl_server_credentials([(secret, chain)], roots, True)


def _context(side: ssl._SSLMethod, cert: Path, key: Path, ca: Path) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # OpenSSL would ask for it on the terminal
        raise InvalidArgumentError(f"`tls_key` {str(key)!r} is encrypted: give it unencrypted")

    context = ssl.SSLContext(side)
    context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in gRPC, `ca` need not be a root
    try:
        context.load_verify_locations(ca)
    except OSError as error:
        raise InvalidArgumentError(
            f"`tls_ca` {str(ca)!r} must hold PEM certificates: {error.strerror}"
        ) from None
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except OSError as error:
        raise InvalidArgumentError(
            f"`tls_cert` {str(cert)!r} and `tls_key` {str(key)!r} must be a PEM certificate and "
            f"its key: {error.strerror}"
        ) from None
    return context
