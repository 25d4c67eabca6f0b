"""The batch job whose default folder is in the fixtures. The writer and the test submit it alike."""

import json
import shutil
from pathlib import Path

SCRIPT = Path(__file__).with_name("two_trainings.py")
COMMAND = f"srun python -m preempt run -- python {SCRIPT.name}"
OPTIONS = ("--job-name=pair", "--nodelist=n1", "--requeue", "--open-mode=append")


def submit(cluster, lines_before="", env=None):
    shutil.copy(SCRIPT, cluster.folder)
    return cluster.sbatch(f"{lines_before}\n{COMMAND}\n", options=OPTIONS, env=env)


def starts(folder):
    """How each training began, oldest first."""
    return [json.loads(line) for line in (folder / "starts.jsonl").read_text().splitlines()]


def results(folder):
    return json.loads((folder / "results.json").read_text())
