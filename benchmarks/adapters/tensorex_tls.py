"""tensorex, embedded workers over `tcp` with mutual TLS."""

import subprocess
import tempfile
from pathlib import Path

import tensorex as tx
from adapters.tensorex_node import NodePeer

SELF_SIGN = "openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=ranks -keyout - -out -"


class Adapter(NodePeer):
    async def start(self, name: str) -> tx.Node:
        command = [*SELF_SIGN.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
        own = subprocess.run(command, check=True, capture_output=True).stdout
        with tempfile.TemporaryDirectory() as folder:
            (pem := Path(folder, "node.pem")).write_bytes(self.ctx.agree(own))
            return await tx.Worker(
                name, token=self.token, transports=["tcp"], tls_cert=pem, tls_key=pem, tls_ca=pem
            )
