"""A certificate authority of a test's own."""

import tempfile
from pathlib import Path

import trustme


class Authority:
    def __init__(self, folder):
        self._folder, self._ca = folder, trustme.CA()

    def issue(self, *names, trusting=None, **validity):
        """The TLS settings of a node with these names."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        files = {f"tls_{kind}": folder / f"{kind}.pem" for kind in ("cert", "key", "ca")}
        issued = self._ca.issue_cert(*names, **validity)
        issued.cert_chain_pems[0].write_to_path(files["tls_cert"])
        issued.private_key_pem.write_to_path(files["tls_key"])
        (trusting or self)._ca.cert_pem.write_to_path(files["tls_ca"])
        return files
