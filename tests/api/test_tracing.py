"""OpenTelemetry spans, in a process of their own since the provider can be set only once."""

import json

from tests.harness import BULK, Program

TRACED = """
    import json
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    with tx.blocking.Worker("before") as node:
        assert node._inner._backend.endpoint.tracer is None
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    with (
        tx.blocking.Worker("a", transports=["tcp"]) as a,
        tx.blocking.Worker("b", peers={"a": a.address}) as b,
        trace.get_tracer("test").start_as_current_span("step") as parent,
    ):
        a.send("x", noise(), to="b", step=7)
        b.recv("x", src="a", step=7)
        a.publish("w", noise(), version=3)
        b.fetch("w", src="a")
        with a.sender("c", to="b") as sender, b.receiver("c", src="a") as receiver:
            sender.send(noise())
            receiver.recv()
        try:
            b.recv("never", src="a", timeout=0)
        except TimeoutError:
            pass
    ours = spans.get_finished_spans()[:-1]
    assert {span.parent.span_id for span in ours} == {parent.get_span_context().span_id}
    print(json.dumps([[span.name, span.status.is_ok, dict(span.attributes)] for span in ours]))
"""


def span(verb, is_ok=True, **attributes):
    return [f"tensorex.{verb}", is_ok, {f"tensorex.{key}": v for key, v in attributes.items()}]


def test_each_transfer_is_a_span_under_its_callers():
    with Program(TRACED) as program:
        spans = json.loads(program.read_line())
    came = {"peers": ["a"], "bytes": BULK, "transports": ["tcp"]}
    assert spans == [
        span("send", name="x", peers=["b"], step=7, bytes=BULK),
        span("recv", name="x", step=7, **came),
        span("publish", name="w", version=3, bytes=BULK),
        span("fetch", name="w", **came),
        span("send", name="c", peers=["b"], bytes=BULK),
        span("recv", name="c", **came),
        span("recv", False, name="never", peers=["a"]),
    ]
