import json
import os

import pytest

from preempt.cli import main


class Diagnosis:
    def __init__(self, code, report, text):
        self.code, self.report, self.text = code, report, text
        self.outcomes = report["outcomes"]
        self.findings = [finding for finding in report["findings"] if finding["severity"] != "note"]
        self.found = sorted({f"{finding['severity']} {finding['code']}" for finding in self.findings})

    def mended(self):
        """The script after every edit that the report gives."""
        lines = self.text.split("\n")
        edits = {tuple(edit.values()) for finding in self.report["findings"] for edit in finding["edits"]}
        for line, old, new in sorted(edits, key=lambda edit: (edit[0], bool(edit[1])), reverse=True):
            replaced = old.split("\n") if old else []
            assert lines[line - 1 : line - 1 + len(replaced)] == replaced
            lines[line - 1 : line - 1 + len(replaced)] = [new] if new else []
        return "\n".join(lines)


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`, on a script given as text."""
    monkeypatch.chdir(tmp_path)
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
