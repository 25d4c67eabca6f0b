import json
import sys
from pathlib import Path

import pytest

from tests.support.processes import fork_server

HERE = Path(__file__).parent


class Commands:
    """Runs `preempt` as a process of its own, in a sandbox."""

    def __init__(self, sandbox):
        self.sandbox = sandbox

    def start(self, *words, env=None):
        # A suite that a shell has put in the background would pass on its deafness to Ctrl-C.
        command = ("env", "--default-signal=INT", sys.executable, "-m", "preempt", *words)
        return self.sandbox.start(*command, env=env)

    def run(self, *words, code=0, env=None):
        process = self.start(*words, env=env)
        assert process.wait(300) == code, process.output
        return process.output

    def json(self, command, *words, **options):
        return json.loads(self.run(command, "--json", *words, **options))

    def warm(self, script, *args, size=1, preload=()):
        """A command line that starts `script` with its imports done."""
        return [sys.executable, "-S", HERE / "warm.py", fork_server(preload), size, HERE / script, *args]

    def drill(self, *flaws, code, size=1, steps=12, options=(), env=None, protected=False):
        """The report on subject.py. Most of its variations write no file, and protection takes time."""
        command = self.warm("subject.py", *flaws, size=size)
        options = options if protected else (*options, "--unprotected")
        limit = ("--steps", steps) if steps else ()
        return self.json("drill", *limit, *options, "--", *command, code=code, env=env)


@pytest.fixture
def cli(sandbox):
    return Commands(sandbox)
