"""torch.distributed.rpc (TensorPipe): one rpc_sync carries the list and returns the reply.

Options: transports, channels (comma-separated; same host defaults to TensorPipe's choice).
"""

import os
import warnings
from typing import ClassVar

import torch
from peer import TIMEOUT_S, Context, ServedPeer, Tensor
from torch.distributed import rpc


def deliver(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    Adapter.current.tensors = tensors
    return Adapter.current.sources


class Adapter(ServedPeer):
    package = "torch"
    current: ClassVar["Adapter"]

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        warnings.filterwarnings("ignore", "You are using a Backend")  # init_rpc's own doing
        Adapter.current = self
        self.tensors: list[torch.Tensor] = []
        os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        forced = {"transports": "uv", "channels": "mpt_uv,basic"} if ctx.placement == "tcp" else {}
        chosen = {key: value.split(",") for key, value in (forced | ctx.options).items()}
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=(ctx.scratch / "store").as_uri(),
            rpc_timeout=TIMEOUT_S,
            _transports=chosen.get("transports"),
            _channels=chosen.get("channels"),
        )
        rpc.init_rpc(f"rank{ctx.rank}", rank=ctx.rank, world_size=2, rpc_backend_options=options)

    def prepare(self, outbox: list[Tensor], inbox: list[Tensor]) -> None:
        super().prepare(outbox, inbox)
        self.sources = [torch.from_numpy(tensor) for tensor in outbox]

    def request(self) -> None:
        self.tensors = rpc.rpc_sync("rank1", deliver, args=(self.sources,))

    def collect(self) -> list[Tensor]:
        tensors, self.tensors = self.tensors, []
        return [tensor.numpy() for tensor in tensors]

    def close(self) -> None:
        rpc.shutdown()
