"""Kills a save before each of its file operations in turn, and looks at what is left."""

import itertools
import os
import signal
import sys

from tests.checkpoint.helpers import Run

OPERATIONS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def die_at(stage):
    count = itertools.count()

    def audit(event, _):
        if event in OPERATIONS and next(count) == stage:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def hook(folder):
    (folder / "note").write_text("a")


for step, background in ((1, False), (2, False), (2, True)):
    seen = []
    for stage in itertools.count():
        run = Run(f"run-{step}-{background}-{stage}", keep=1)
        run.save(1, [hook], state={"value": "old"})
        if (child := os.fork()) == 0:
            die_at(stage)
            if background:
                run.start(step, [hook], state={"value": "new"}).result()
            else:
                run.save(step, [hook], state={"value": "new"})
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        seen.append(run.value())
        assert all(name.startswith("step-") and "damaged" not in name for name in run.names()), run.names()
        run.save(step, state={"value": "next"})
        assert (run.names(), run.value()) == ([f"step-{step}"], "next")
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert [value for value, _ in itertools.groupby(seen)] == ["old", "new"], seen
    assert min(seen.count("old"), seen.count("new")) > 5, seen
