"""What `tensorex send` and `tensorex recv` print, on a terminal and off one."""

import asyncio
import json
import os
import pty
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.harness import BULK, Daemon, Process, Program, assert_same, eventually, noise, workers

pytestmark = pytest.mark.anyio


@pytest.fixture
async def pair():
    async with workers("a", "b") as started:
        yield started


async def test_the_commands_report_in_json_and_draw_nothing_off_a_terminal(pair, tmp_path):
    (a, b), path, copy = pair, tmp_path / "w.safetensors", tmp_path / "copy.npz"
    save_file({"p": noise(), "q": noise(8)}, path)
    sending = ("send", a.address, path, "--to", "b", "--wait")
    receiving = ("recv", b.address, copy, "--from", "a", "--name", "w")
    shared = {"name": "w", "step": 7, "from": "a", "to": "b", "tensors": 2, "bytes": BULK + 8}
    flags, env = ("--step", "7", "--json"), {"FORCE_COLOR": "1"}
    with (
        Process(*Daemon.COMMAND, *sending, *flags, env=env) as sender,
        Process(*Daemon.COMMAND, *receiving, *flags, env=env) as receiver,
    ):
        for process, status, file in ((sender, "delivered", path), (receiver, "saved", copy)):
            report = json.loads(await process.line())
            assert report.pop("seconds") > 0
            assert report == shared | {"status": status, "file": str(file)}
            await process.succeeds()
            assert process.stderr == ""
    with np.load(copy) as saved:
        assert_same(dict(saved), {"p": noise(), "q": noise(8)})


async def test_a_terminal_shows_each_phase_and_only_known_figures(pair, tmp_path):
    (a, b), (screen, terminal) = pair, pty.openpty()
    source = """
        from tensorex_server.cli import main as cli
        os.dup2(os.open(sys.argv.pop(), os.O_WRONLY | os.O_NOCTTY), 2)
        cli.main()
    """
    arguments = ("recv", b.address, tmp_path / "x.npy", "--from", "a", os.ttyname(terminal))
    drawn, loop = bytearray(), asyncio.get_running_loop()
    loop.add_reader(screen, lambda: drawn.extend(os.read(screen, 2**16)))
    try:
        with Program(source, *arguments, env={"TERM": "xterm", "COLUMNS": "100"}) as program:
            await eventually(lambda: b"waiting for a" in drawn)
            await a.send("x", noise(), to="b")
            assert (await program.line()).startswith("saved 'x' from a: 1 tensor, 3 MiB, in ")
            await eventually(lambda: b"\x1b[?25h" in drawn)  # the cursor is back
    finally:
        loop.remove_reader(screen)
        os.close(screen)
        os.close(terminal)
    text = re.sub(r"\x1b\[[0-9;?]*\w|[━╸╺]", "", drawn.decode())
    frames = {" ".join(frame.split()) for frame in text.split("\r")}
    for frame in ("waiting for a", "receiving", "writing 0.0/3.0 MiB", "writing 3.0/3.0 MiB"):
        assert any(re.fullmatch(rf"{frame} 0:\d\d:\d\d", each) for each in frames), frames
