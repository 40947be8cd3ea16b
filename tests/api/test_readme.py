"""The README's examples run as they are written, but on free ports. Its links lead somewhere."""

import re
import shlex
from contextlib import ExitStack

from tests.harness import ROOT, Daemon, Process, free_address


def test_the_examples_print_what_their_comments_say():
    text = (ROOT / "README.md").read_text()
    for address in ("127.0.0.1:7001", "127.0.0.1:7002"):
        text = text.replace(address, free_address())
    programs = re.findall(r"```python\n(.*?)```", text, re.S)
    daemons = re.findall(r"^tensorex (serve .*)", text, re.M)
    assert programs and daemons
    with ExitStack() as stack:
        for command in daemons:
            stack.enter_context(Process(*Daemon.COMMAND, *shlex.split(command)))
        running = [stack.enter_context(Process("-c", source)) for source in programs]
        for source, process in zip(programs, running, strict=True):
            for promised in re.findall(r"print\(.*  # (.*)", source):
                assert process.read_line() == promised
            assert (process.wait(), process.stderr) == (0, "")
        (command,) = re.findall(r"`tensorex (status .*?)`", text)
        status = stack.enter_context(Process(*Daemon.COMMAND, *shlex.split(command)))
        assert status.read_line().startswith("trainer at ")


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
