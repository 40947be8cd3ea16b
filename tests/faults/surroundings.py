"""The calls that are pending around a transfer: those that a fault must end, and must not."""

ASIDE_BYTES = 1 << 18


def has_waiter(stats, name):
    return any(each.key.name == name for each in stats.waiting)


def has_value(stats, name):
    return name in [each.key.name for each in stats.values] + [each.name for each in stats.versions]


def has_dropped_watches(stats, own):
    return not has_waiter(stats, f"never to {own}") and not has_value(stats, f"lent by {own}")


def start_watches(cast):
    """By caller, calls that the other end never answers, so that only a fault can end them."""
    watches = {}
    for caller, own, other in ((cast.sender, "a", "b"), (cast.receiver, "b", "a")):
        lend = {"name": f"lent by {own}", "value": 0, "to": other, "mode": "lend"}
        watches[caller] = [
            caller.start("call", "send", lend),
            caller.start("call", "recv", {"name": f"never to {own}", "src": other}),
        ]
    for worker, own, other in ((cast.a, "a", "b"), (cast.b, "b", "a")):
        worker.do("until", has_value, f"lent by {own}")
        worker.do("until", has_waiter, f"never to {other}")
    return watches


class Bystanders:
    """The victim's nearest neighbour waits twice for worker c, from before the fault."""

    def __init__(self, case, cast):
        self._c = cast.c
        neighbour, self._name = (cast.receiver, "b") if case.hits_source else (cast.sender, "a")
        if case.hits_client:  # another client of its daemon
            neighbour = cast.roles["neighbour"] = cast.fork(case.role)
            self._name = "a" if case.hits_source else "b"
            cast.open(neighbour).result()
        self._calls = {name: neighbour.start("receive_aside", name) for name in ("during", "after")}
        cast.c.do("until", has_waiter, "after")

    def exchange(self, name):
        self._c.do("send_aside", name, self._name, ASIDE_BYTES)
        self._calls[name].result()
