"""Two processes train one model, a half each, in a plain blocking PyTorch loop.

It needs torch. Run each of these in a terminal of its own, in either order:

    python pipeline_training.py first 127.0.0.1:7001
    python pipeline_training.py last 127.0.0.1:7001
"""

import argparse
from collections.abc import Iterator

import torch
from torch import nn

import tensorex as tx

STEPS = 20
MICROBATCHES = 4
LEARNING_RATE = 0.1
CUT = 4  # the first stage has the layers before this one


def whole_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 512), nn.LayerNorm(512)),
        *(nn.Linear(512, 128), nn.GELU(), nn.Linear(128, 8)),
    )


def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        inputs = torch.randn(256, 32, generator=generator)
        yield inputs, inputs[:, :8].argmax(dim=1)


def first(address: str) -> None:
    layers = whole_model()[:CUT]
    optimizer = torch.optim.SGD(layers.parameters(), lr=LEARNING_RATE)
    with (
        tx.blocking.Worker("first", peers={"last": address}) as node,
        node.sender("activations", to="last") as forward,
        node.receiver("gradients", src="last") as backward,
    ):
        for inputs, labels in batches():
            outputs = []
            for x, y in zip(inputs.chunk(MICROBATCHES), labels.chunk(MICROBATCHES), strict=True):
                outputs.append(layers(x))
                # This returns at once, so the stages work on different microbatches together.
                forward.send((outputs[-1], y))
            for output in outputs:  # a channel keeps order, so gradients need no tags
                output.backward(backward.recv())
            optimizer.step()
            optimizer.zero_grad()


def last(address: str) -> None:
    layers = whole_model()[CUT:]
    optimizer = torch.optim.SGD(layers.parameters(), lr=LEARNING_RATE)
    with (
        tx.blocking.Worker("last", listen=address) as node,
        node.receiver("activations", src="first") as forward,
        node.sender("gradients", to="first") as backward,
    ):
        total = 0.0
        # The loop ends when the first stage closes its channel, and raises if it crashes.
        for count, (hidden, labels) in enumerate(forward, start=1):
            hidden.requires_grad_()  # tensors arrive detached
            loss = nn.functional.cross_entropy(layers(hidden), labels) / MICROBATCHES
            loss.backward()
            backward.send(hidden.grad, mode="give")  # we are done with it, so skip the snapshot
            total += loss.item()
            if count % MICROBATCHES == 0:
                optimizer.step()
                optimizer.zero_grad()
                print(f"step {count // MICROBATCHES}: loss {total:.6f}")
                total = 0.0


if __name__ == "__main__":
    stages = {"first": first, "last": last}
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=stages)
    parser.add_argument("address", help="the last stage's HOST:PORT")
    arguments = parser.parse_args()
    stages[arguments.stage](arguments.address)
