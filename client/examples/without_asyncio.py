"""The same calls with no `await`. The two workers could as well be on two machines.

python without_asyncio.py
"""

import numpy as np

import tensorex as tx

with (
    tx.blocking.Worker("learner") as learner,
    tx.blocking.Worker("actor", peers={"learner": learner.address}) as actor,
):
    # A receive may come first. With wait=False it is a concurrent.futures.Future.
    arriving = learner.recv("episode", src="actor", wait=False)
    actor.send("episode", {"rewards": np.array([1.0, 0.5, 2.0]), "done": True}, to="learner")
    episode = arriving.result()
    print(f"return {episode['rewards'].sum()}, done {episode['done']}")

    try:
        learner.recv("episode", src="actor", timeout=0.1)
    except tx.DeadlineExceededError as error:
        print(error)
