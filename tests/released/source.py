"""A release's source, from git's history."""

import subprocess

from tests.support.processes import ROOT

RELEASE = "ba2a9ef"
"""Version 0.1.0."""


def in_history(commit):
    """False in a shallow clone, and in a copy of the files."""
    return subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode == 0


def extract(commit, folder):
    """Put the packages of `commit` in `folder`, which can then go on PYTHONPATH."""
    command = ["git", "archive", commit, "preempt", "hydra_plugins"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=60).stdout
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True, timeout=60)
    return folder
