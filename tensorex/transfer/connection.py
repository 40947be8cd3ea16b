"""A session, with the two halves that move values over it."""

from __future__ import annotations

from collections import Counter

from tensorex.net.endpoint import Endpoint
from tensorex.net.managers import Managers
from tensorex.net.session import Session
from tensorex.transfer.inbound import Inbound
from tensorex.transfer.outbound import Outbound


class Connection:
    def __init__(self, endpoint: Endpoint, session: Session, received: Counter[str]) -> None:
        self.session, self.managers = session, Managers(endpoint, session)
        self.inbound, self.outbound = Inbound(self.managers, received), Outbound(self.managers)

    async def run(self) -> None:
        """Handle messages until the session ends."""
        try:
            await self.session.run()
        finally:
            await self.managers.stopped()
