"""Baseline: one thread copies each tensor inside one process."""

import numpy as np
from peer import Peer


class Adapter(Peer):
    package = "numpy"
    local = True

    def request(self) -> None:
        for source, target in zip(self.outbox, self.inbox, strict=True):
            np.copyto(target, source)

    def respond(self) -> None:
        pass
