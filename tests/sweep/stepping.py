"""An event loop that takes commands on its standard input, and can be run one turn at a time."""

import asyncio
import inspect
import json
import os
import selectors
import sys
import traceback


class Stepper(selectors.DefaultSelector):
    """A loop calls `select` once between turns, so blocking in it holds the loop.

    A command is a line of JSON that names a method of the stepper or of the actor. Each is
    answered before the next is sent. While the loop is held, commands run between its turns.
    """

    def __init__(self, actor):
        super().__init__()
        self._actor = actor
        self._held = False
        self._had_work = None  # of the turn that was asked for and is not yet answered
        self._command = None

    def run(self):
        loop = asyncio.SelectorEventLoop(self)
        loop.add_reader(sys.stdin, lambda: self._obey(*_read()))
        loop.run_forever()

    def hold(self):
        self._held = True

    def release(self):
        self._held = False

    def select(self, timeout=None):
        if self._had_work is not None:
            _answer(result=self._had_work)
            self._had_work = None
        while self._held:
            name, arguments = _read()
            if name == "turn":
                events = super().select(0)
                self._had_work = bool(events) or timeout == 0
                return events
            self._obey(name, arguments)
            timeout = 0  # the command may have scheduled a callback
        return super().select(timeout)

    def _obey(self, name, arguments):
        try:
            result = getattr(self if name in ("hold", "release") else self._actor, name)(*arguments)
        except Exception:
            return _answer(error=traceback.format_exc())
        if inspect.iscoroutine(result):
            self._command = asyncio.create_task(_answer_when_done(result))
        else:
            _answer(result=result)


async def _answer_when_done(coroutine):
    try:
        _answer(result=await coroutine)
    except Exception:
        _answer(error=traceback.format_exc())


def _read():
    if not (line := sys.stdin.readline()):
        os._exit(0)  # the test has gone
    return json.loads(line)


def _answer(**answer):
    sys.stdout.write(json.dumps(answer) + "\n")
