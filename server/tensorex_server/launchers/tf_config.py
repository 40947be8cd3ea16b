"""TensorFlow's description of a cluster."""

from __future__ import annotations

import json
import os

from tensorex.errors import InvalidArgumentError
from tensorex.names import WorkerName
from tensorex.net.addresses import Address
from tensorex.quoting import quoted
from tensorex_server.launchers.launch import Roster, check_job, number

EXAMPLE = '{"cluster": {"worker": ["a:7001", "b:7001"]}, "task": {"type": "worker", "index": 0}}'


def from_tf_config(job: str | None) -> Roster:
    text = os.environ["TF_CONFIG"]
    try:
        config = json.loads(text)
        cluster = {kind: _by_index(tasks) for kind, tasks in config["cluster"].items()}
        own_kind, own_index = config["task"]["type"], config["task"].get("index", 0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InvalidArgumentError(
            f"TF_CONFIG must be like {EXAMPLE}, not {quoted(text)}"
        ) from None
    if job not in (None, own_kind) and list(cluster) != [own_kind]:
        raise InvalidArgumentError(
            f"`job` cannot rename one of the several types in TF_CONFIG: the other tasks know "
            f"this one as {quoted(own_kind)}"
        )

    def name(kind: object, index: object) -> WorkerName:
        found = check_job("a task's type in TF_CONFIG", kind)
        task = number("a task's index in TF_CONFIG", index)
        return WorkerName(job if job and kind == own_kind else found, 0, str(task))

    tasks = {
        name(kind, index): Address.parse(f"the address of {name(kind, index)} in TF_CONFIG", text)
        for kind, addresses in cluster.items()
        for index, text in addresses.items()
    }
    own = name(own_kind, own_index)
    # TensorFlow leaves an evaluator out of the cluster.
    if own not in tasks and own_kind != "evaluator":
        raise InvalidArgumentError(
            f"the cluster in TF_CONFIG has no task {own_index} of {own_kind}"
        )
    return Roster(own, tasks)


def _by_index(tasks: object) -> dict[object, object]:
    """A job is a list of addresses or, if it is sparse, a mapping."""
    if isinstance(tasks, list):
        return dict(enumerate(tasks))
    if isinstance(tasks, dict):
        return tasks
    raise TypeError
