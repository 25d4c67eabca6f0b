"""Times `preempt status` and `preempt drill`. No framework has their like, so each has a plainer peer."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import time

import preempt

_PREEMPT = [sys.executable, "-m", "preempt"]
_DRILLED_STEPS, _ATTEMPTS = "10", 3


def _seconds(command, folder, timeout_s):
    began = time.monotonic()
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout_s)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} has failed:\n{result.stdout}{result.stderr}")
    return time.monotonic() - began


def write_sweep(folder, runs):
    """Each run is stopped a few times. `status` reads no weights, so the runs have none."""
    for run in range(runs):
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(preempt.Preempted), preempt.Guard(dir=folder / str(run)) as guard:
                guard.resume()
                guard.request_stop()
                guard.step()


def time_status(folder, timeout_s):
    """The seconds of `status`, and those of a Python that does nothing. Each is the best of five."""
    commands = [*_PREEMPT, "status", str(folder)], [sys.executable, "-c", "pass"]
    return [min(_seconds(command, folder, timeout_s) for _ in range(5)) for command in commands]


def time_drill(workload, folder, timeout_s):
    """The seconds of a drill with one stop, and those of one run of its script."""
    fields = json.dumps(dataclasses.asdict(workload))
    script = [sys.executable, "-m", "benchmarks.interfaces.drilled", fields, _DRILLED_STEPS]
    drill = [*_PREEMPT, "drill", "--stops", "1", "--timeout", str(timeout_s), "--", *script]
    return [_seconds(command, folder, timeout_s) for command in (drill, script)]
