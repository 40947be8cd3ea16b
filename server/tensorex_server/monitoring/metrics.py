"""A worker's Prometheus metrics. Each is read when asked for, and none walks the values held."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorex.transports import TRANSPORTS
from tensorex_server.exchange.core import Exchange


def registry_of(exchange: Exchange) -> CollectorRegistry:
    """Not the global one, which other workers and the embedding program would share."""
    registry = CollectorRegistry()
    registry.register(_WorkerCollector(exchange))
    ProcessCollector(registry=registry)
    return registry


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tensorex_{name}", meaning, value)


def _labelled(
    name: str, meaning: str, label: str, values: Mapping[str, float], *, counts: bool = False
) -> Metric:
    kind = CounterMetricFamily if counts else GaugeMetricFamily
    family = kind(f"tensorex_{name}", meaning, labels=[label])
    for text, value in values.items():
        family.add_metric([text], value)
    return family


def _by_transport(
    name: str, meaning: str, read: Callable[[str], float], *, counts: bool = False
) -> Metric:
    values = {transport: read(transport) for transport in TRANSPORTS}
    return _labelled(name, meaning, "transport", values, counts=counts)


def _by_memory(name: str, meaning: str, host: int, device: int) -> Metric:
    return _labelled(name, meaning, "memory", {"host": host, "device": device})


def _age(since: float | None) -> float:
    return 0.0 if since is None else time.monotonic() - since


class _WorkerCollector(Collector):
    """For the worker's own loop only, as nothing that it reads is locked."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def collect(self) -> Iterator[Metric]:
        exchange = self._exchange
        outbox, totals = exchange.outbox, exchange.stats(in_full=False)
        yield _labelled("worker_info", "The worker's name.", "worker", {str(exchange.name): 1})
        for name, whom, counted in (
            ("received_bytes", "peers", exchange.from_peers),
            ("client_received_bytes", "clients", exchange.from_clients),
        ):
            yield _by_transport(name, f"Received from {whom}.", counted.__getitem__, counts=True)
        yield CounterMetricFamily("tensorex_sent_bytes", "Received by peers.", totals.bytes_sent)

        used = totals.buffered_bytes, totals.buffered_device_bytes
        pools = totals.pool_bytes, totals.device_pool_bytes
        yield _by_memory("buffered_bytes", "What counts against the limit.", *used)
        yield _by_memory(
            "buffer_limit_bytes", "The limit, at which sends wait.", *outbox.budget.limits
        )
        yield _by_memory("pool_bytes", "The pool's slabs, touched or not.", *pools)
        yield _gauge("headroom_bytes", "In use beyond the limit.", totals.headroom_bytes)
        yield _gauge("idle_bytes", "Of the pool, touched and free.", totals.idle_bytes)
        yield _gauge("shared_bytes", "Allocated for this process's slabs.", totals.shared_bytes)
        yield _gauge("cached_bytes", "Cached of other workers' versions.", totals.cached_bytes)

        oldest = outbox.table.oldest_value()
        sent = oldest.since if oldest else None
        waiters, asked = exchange.waiting()
        yield _gauge("values", "Undelivered values, once for each receiver.", outbox.table.values)
        yield _gauge("oldest_value_age_seconds", "The oldest one's age, or 0.", _age(sent))
        yield _gauge("waiters", "Receives that wait here.", waiters)
        yield _gauge("oldest_waiter_age_seconds", "The oldest one's age, or 0.", _age(asked))
        yield _gauge("leases", "Values that are being read or passed on.", totals.leases)
        yield _gauge("versions", "Published versions that are held.", len(exchange.versions))

        connected = [peer for peer in totals.peers if peer.connected]
        unavailable = exchange.endpoint.unavailable
        yield _gauge("peers", "Peers that are known, connected or not.", len(totals.peers))
        yield _gauge("peers_connected", "Peers that are connected.", len(connected))
        yield _by_transport(
            "transport_available", "1 if this worker can use it.", lambda t: t not in unavailable
        )
        yield _by_transport(
            "transport_refused_peers",
            "Connected peers from which it cannot read.",
            lambda t: sum(t in peer.refused for peer in connected),
        )
