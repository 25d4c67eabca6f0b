import json
import os
import sys

import pytest

from preempt._tools.cli import main

GUARDED = "import preempt\nwith preempt.Guard() as guard:\n    guard.resume()\n"
RECIPE = "srun preempt run -- python train.py"


class Diagnosis:
    def __init__(self, code, report, text):
        self.code, self.report, self.text = code, report, text
        self.outcomes = report["outcomes"]
        self.findings = [finding for finding in report["findings"] if finding["severity"] != "note"]
        self.found = sorted({f"{finding['severity']} {finding['code']}" for finding in self.findings})

    def mended(self):
        """The script after every edit that the report gives."""
        lines = self.text.split("\n")
        edits = [edit for finding in self.report["findings"] for edit in finding["edits"]]
        edits = list({tuple(edit.values()): edit for edit in edits}.values())
        for edit in edits:
            if edit["old"] is not None:
                assert lines[edit["line"] - 1] == edit["old"]
                lines[edit["line"] - 1] = edit["new"]
        for edit in sorted(edits, key=lambda edit: edit["line"])[::-1]:
            if edit["old"] is None:
                lines.insert(edit["line"] - 1, edit["new"])
        return "\n".join(lines)


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`, on a script given as text. A train.py with a guard is there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    (tmp_path / "train.py").write_text(GUARDED)
    for name in [name for name in os.environ if name.startswith("SBATCH_")]:
        monkeypatch.delenv(name)

    def run(text, *options):
        (tmp_path / "job.sbatch").write_bytes(text if isinstance(text, bytes) else text.encode())
        code = main(["doctor", "--json", *options, "job.sbatch"])
        return Diagnosis(code, json.loads(capsys.readouterr().out), text)

    return run


def script(
    body="srun python train.py", signal="USR2@120", more="--time=4:00:00 --requeue --open-mode=append"
):
    lines = ["#!/bin/bash", *[f"#SBATCH --signal={signal}"] * bool(signal), f"#SBATCH {more}", body]
    return "\n".join(lines) + "\n"
