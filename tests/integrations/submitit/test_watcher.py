"""Job states that the private cluster cannot produce, since it has no sacct."""

import pytest

from preempt.integrations._submitit.watcher import Watcher

GONE = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
DOWN = "echo 'Unable to contact slurm controller' >&2; exit 1"


@pytest.mark.parametrize(
    ("squeue", "sacct", "state", "done"),
    [
        ("echo '7|SUSPENDED|n1|'", None, "SUSPENDED", False),
        ("echo '7|PENDING||'", "PREEMPTED", "PENDING", False),
        ("echo '7|PREEMPTED|n1|'", None, "PREEMPTED", True),
        (GONE, "CANCELLED by 1000", "CANCELLED by 1000", True),
        (GONE, None, "ENDED", True),
        (DOWN, None, "UNKNOWN", False),
        (DOWN, "PREEMPTED", "UNKNOWN", False),
        (DOWN, "FAILED", "FAILED", True),
    ],
)
def test_a_job_is_done_only_when_slurm_says_so(tmp_path, monkeypatch, squeue, sacct, state, done):
    history = f"echo 'JobID|State|NodeList'; echo '7|{sacct}|n1'" if sacct else "exit 1"
    for name, body in {"squeue": squeue, "sacct": history}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    watcher = Watcher()
    assert (watcher.get_state("7"), watcher.is_done("7")) == (state, done)
