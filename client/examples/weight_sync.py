"""A trainer publishes distilgpt2 after each step, to readers that come and go.

It needs torch and transformers. Run each of these in a terminal of its own, in any order:

    python weight_sync.py trainer 127.0.0.1:7001
    python weight_sync.py reader:1 127.0.0.1:7001
    python weight_sync.py reader:2 127.0.0.1:7001

Kill a reader, start it again, or add another, at any time. Readers run until the trainer has gone.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorex as tx

MODEL = "distilbert/distilgpt2"
STEPS = 100
PROMPT, ANSWER = "The capital of the Moon is", " Tycho City."

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)  # in eval mode, so there is no dropout


@torch.no_grad()
def next_logits() -> torch.Tensor:
    return model(**tokenizer(PROMPT, return_tensors="pt")).logits[0, -1]


def trainer(address: str) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-4)
    lesson = tokenizer(PROMPT + ANSWER, return_tensors="pt").input_ids
    answer, expected = tokenizer.encode(ANSWER)[0], {}
    # A blocking worker serves its readers in the background, while this thread computes.
    with tx.blocking.Worker("trainer", listen=address) as node:
        for version in range(STEPS):
            model(lesson, labels=lesson).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            node.publish("weights", model.state_dict(), version=version)
            expected[version] = next_logits()

            seen = None
            while seen != version:  # any one reader will do, so a dead one holds nothing up
                reader, (seen, logits) = node.recv_from("report", src="reader:*")
                error = (logits - expected[seen]).abs().max()
                loss = -logits.log_softmax(0)[answer]
                print(f"{reader} at version {seen}: loss {loss:.4f}, logits off by {error:g}")


def reader(name: str, address: str) -> None:
    weights, version = model.state_dict(), None  # these tensors are the model's own memory
    with tx.blocking.Worker(name, peers={"trainer": address}) as node:
        while True:
            # The newest version, so a reader that is late or slow skips those between.
            version, _ = node.fetch("weights", src="trainer", after=version, out=weights)
            node.send("report", (version, next_logits()), to="trainer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name", help="trainer, or reader:TASK")
    parser.add_argument("address", help="the trainer's HOST:PORT")
    arguments = parser.parse_args()
    if arguments.name == "trainer":
        trainer(arguments.address)
    else:
        reader(arguments.name, arguments.address)
