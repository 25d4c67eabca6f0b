"""A release's source, from git's history."""

import subprocess

from tests.support.processes import ROOT


def extract(commit, folder):
    """Put the packages of `commit` in `folder`, which can then go on PYTHONPATH."""
    command = ["git", "archive", commit, "preempt", "hydra_plugins"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=60).stdout
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True, timeout=60)
    return folder
