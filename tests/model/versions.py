"""Versions that are published and fetched."""

import tensorex as tx
from tests.model.traffic import Traffic
from tests.model.world import READ


class Versions(Traffic):
    _last_fetched = None

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self._wanted = {}  # by call, the least version that it can end with

    async def _send(self, call, nbytes, mode, ttl, timeout):
        sent, mode = self._new(nbytes), mode.replace("lend", "copy")
        with self._sending(call, sent, mode, timeout) as array:
            await call.process.node.publish(
                self.name,
                array,
                version=sent.number,
                keep=self.cluster.world.random.choice([1, 2]),
                mode=mode,
                timeout=timeout,
            )

    def _newest(self):
        return max((n for n, s in self.sent.items() if s.returned and not s.is_optional), default=0)

    async def _receive(self, call, out, timeout):
        exact = max(len(self.sent), 1)
        asked = self.cluster.world.random.choice(
            [{}, {"after": self._last_fetched}, {"version": exact}]
        )
        self._wanted[call] = asked.get("version") or (asked.get("after") or 0) + 1
        newest = self._newest()
        try:
            version, value = await call.process.node.fetch(
                self.name, src=self.cluster.source, out=out, timeout=timeout, **asked
            )
        except tx.NotFoundError:
            assert "version" in asked and len(self.sent) > exact, "the version is still kept"
        else:
            assert self._identify(value, out).number == version == asked.get("version", version)
            assert version >= self._wanted[call]
            is_newest = version >= newest or self.sent[newest].is_optional
            assert is_newest or "version" in asked, f"{version} was fetched after {newest} was out"
            self._last_fetched = version
        finally:
            del self._wanted[call]

    def act(self, choice):
        self.send(READ, "copy", None, None)

    def check_at_rest(self):
        super().check_at_rest()
        assert all(least > self._newest() for least in self._wanted.values()), "a fetch hangs"

    def drain(self):
        return False

    def check_drained(self):
        pass

    async def tidy(self, node):
        if node is self.cluster.sender.node:
            await node.unpublish(self.name)
