"""Starts Python scripts as real processes, forked from one that has imported torch already.

A cold start costs each rank seconds of CPU. A forked rank has its own pid, session, signals and
interpreter exit, so only tests of start-up itself need a cold one.
"""

import gc
import importlib
import json
import os
import runpy
import select
import sys
from pathlib import Path


def serve():
    """Fork on each request line, and write each child's pid and exit code beside its log.

    Returns the request in the child, and None in the server once its input ends.
    """
    logs = {}
    unread = b""
    while True:
        if select.select([0], [], [], 0.01 if logs else None)[0]:
            data = os.read(0, 1 << 20)
            if not data:
                return None
            *lines, unread = (unread + data).split(b"\n")
            for request in map(json.loads, lines):
                if (pid := os.fork()) == 0:
                    return request
                logs[pid] = request["log"]
                publish(f"{request['log']}.pid", pid)
        for pid in list(logs):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                publish(f"{logs.pop(pid)}.code", os.waitstatus_to_exitcode(status))


def publish(path, value):
    Path(f"{path}.new").write_text(str(value))
    os.rename(f"{path}.new", path)


def become(request):
    os.setsid()
    os.chdir(request["cwd"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(request["env"])
    # Fresh processes do not share their seeds.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    sys.argv = request["argv"]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    for module in ("numpy.random", "torch", "torch._dynamo", "torch.distributed.checkpoint", *sys.argv[1:]):
        importlib.import_module(module)
    gc.freeze()
    if chosen := serve():
        become(chosen)
