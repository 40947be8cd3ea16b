"""A process of test_first_release.py. It refuses to run any code but that in $EXPECTED_FOLDERS.

`serve ...` is the daemon. `worker NAME` and `client ADDRESS` start a node and print its address.
Then each line of input names a function of release_scenarios.py and its arguments, in JSON.
"""

import asyncio
import importlib
import json
import os
import runpy
import sys
import traceback
from pathlib import Path

import tensorex as tx
from tests.harness import patience
from tests.slow import release_scenarios


def check_imports():
    expected = os.environ["EXPECTED_FOLDERS"].split(os.pathsep)
    for package in ("tensorex", "tensorex_client", "tensorex_server"):
        [folder] = importlib.import_module(package).__path__
        assert str(Path(folder).parent) in expected, f"{folder} is not in one of {expected}"


async def obey(kind, argument):
    async with tx.Worker(argument) if kind == "worker" else tx.connect(argument) as node:
        print(node.address)
        while line := await asyncio.to_thread(sys.stdin.readline):
            function, *arguments = json.loads(line)
            try:
                async with asyncio.timeout(patience()):
                    reply = {"result": await getattr(release_scenarios, function)(node, *arguments)}
            except Exception:
                reply = {"error": traceback.format_exc()}
            print(json.dumps(reply))


if __name__ == "__main__":
    check_imports()
    if sys.argv[1] == "serve":
        runpy.run_module("tensorex_server", run_name="__main__")
    else:
        asyncio.run(obey(*sys.argv[1:]))
