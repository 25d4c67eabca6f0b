"""The plain loop as a job of submitit's local executor: without `attach`, and with it and a guard."""

import time

import submitit

from benchmarks.interfaces import timeline
from benchmarks.interfaces.with_guard import guarded, own
from preempt.integrations.submitit import attach

__all__ = ["guarded", "launch", "own"]


def launch(train, workload, folder, timeout_s):
    """The start is timed from the submission, so it includes the imports and the building of the model."""
    executor = submitit.LocalExecutor(folder / "jobs")
    if train is guarded:
        attach(executor)
    executor.update_parameters(timeout_min=timeout_s // 60)
    timeline.note(folder, "began")
    job = executor.submit(timeline.run_attempt, train, workload, folder)
    deadline = time.monotonic() + timeout_s
    while not job.done() and time.monotonic() < deadline:
        time.sleep(0.1)
    if "ended" not in (folder / "timeline").read_text():
        job.cancel()
        raise RuntimeError(f"the job has not come to its end:\n{job.stderr()}")
