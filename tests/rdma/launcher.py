"""Starts Python modules in a guest by forking, since importing takes half a minute there.

With no arguments this imports the slow modules and serves. With `MODULE ARG...` it acts like
`python -m`: the module gets this process's user, environment and output, and dies with it.
"""

import importlib
import json
import os
import select
import signal
import socket
import sys

_ADDRESS = "\0tensorex-test-launcher"
_PRELOADED = (
    "tensorex_server.cli.main",
    "tensorex_client.client",
    "tests.harness",
    "tests.rdma.lab.agent",
    "pytest",
)
_MAX_REQUEST = 1 << 16
_PR_SET_DUMPABLE = 4


def launch(argv):
    request = {"argv": argv, "env": dict(os.environ), "uid": os.getuid(), "gid": os.getgid()}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(_ADDRESS)
        socket.send_fds(server, [json.dumps(request).encode()], [sys.stdout.fileno()])
        return int(server.recv(16))


def serve():
    for name in _PRELOADED:
        importlib.import_module(name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_ADDRESS)
        listener.listen()
        print("ready", flush=True)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            client, _ = listener.accept()
            if os.fork() == 0:
                break
            client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, (output,), _, _ = socket.recv_fds(client, _MAX_REQUEST, 1)
    if job := os.fork():
        _supervise(job, client)
    client.close()
    _run(output, **json.loads(request))


def _supervise(job, client):
    from tests.rdma.lab.agent import pidfd_open

    try:
        select.select([client, pidfd_open(job)], [], [])
        os.killpg(job, signal.SIGKILL)
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
    finally:
        os._exit(0)


def _run(output, argv, env, uid, gid):
    import ctypes
    import runpy

    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.close(output)
    os.setgid(gid)
    os.setuid(uid)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1)  # as after an exec: /proc/self is the user's
    os.environ.update(env)
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1:]) if sys.argv[1:] else serve())
