import json
from pathlib import Path

import pytest

APP = Path(__file__).with_name("app.py")


class App:
    def __init__(self, sandbox):
        self.sandbox = sandbox

    def start(self, *overrides, env=None):
        return self.sandbox.python(APP, *overrides, env=env, preload=("hydra",))

    def run(self, *overrides, env=None):
        process = self.start(*overrides, env=env)
        assert process.wait() == 0, process.output
        return self.reports()

    def reports(self):
        """What the jobs found, by job number. Each report is read once."""
        paths = sorted(self.sandbox.folder.glob("report-*.json"))
        found = [json.loads(path.read_text()) for path in paths]
        for path in paths:
            path.unlink()
        return found


@pytest.fixture
def app(sandbox):
    return App(sandbox)
