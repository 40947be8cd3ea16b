"""Arrow Flight: one long-lived DoExchange, a record batch per tensor. Same host: a Unix socket."""

from typing import Any

import pyarrow as pa
from peer import HOST, Context, ServedPeer, Tensor
from pyarrow import flight

SCHEMA = pa.schema([("values", pa.float32())])


class Server(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(self, location: str, peer: "Adapter") -> None:
        super().__init__(location)
        self.peer = peer

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        writer.begin(SCHEMA)
        arrived = []
        for chunk in reader:
            arrived.append(chunk.data.column(0).to_numpy())
            if len(arrived) == len(self.peer.inbox):
                self.peer.received, arrived = arrived, []
                writer.write_batch(self.peer.batches[0])


class Adapter(ServedPeer):
    package = "pyarrow"

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        tcp = ctx.placement == "tcp"
        unix = f"grpc+unix://{ctx.scratch}/flight"
        if ctx.rank == 1:
            self.server = Server(f"grpc://{HOST}:0" if tcp else unix, self)
            ctx.swap(f"grpc://{HOST}:{self.server.port}" if tcp else unix)
        else:
            self.client = flight.connect(
                ctx.swap(), generic_options=[("grpc.enable_http_proxy", 0)]
            )
            descriptor = flight.FlightDescriptor.for_command(b"bench")
            self.writer, self.reader = self.client.do_exchange(descriptor)
            self.writer.begin(SCHEMA)

    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        super().prepare(outbox, inbox)
        self.batches = [pa.record_batch([pa.array(t)], schema=SCHEMA) for t in outbox]  # views

    def request(self) -> None:
        for batch in self.batches:
            self.writer.write_batch(batch)
        self.received = [self.reader.read_chunk().data.column(0).to_numpy()]

    def close(self) -> None:
        if self.ctx.rank == 0:
            self.writer.close()
            self.client.close()
        self.ctx.swap()
        if self.ctx.rank == 1:
            self.server.shutdown()
