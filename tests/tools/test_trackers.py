import os
import signal
import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import preempt
from tests.support import internals
from tests.support.docs import python_blocks


def run_the_manuals_script(step, signum, flushed):
    """With a signal in `step`. If `flushed`, that step's point has reached the disk by then."""
    real_step, names = preempt.Guard.step, {}

    def disturbed_step(guard):
        if guard.steps + 1 == step:
            if flushed:
                names["writer"].flush()
            os.kill(os.getpid(), signum)
        real_step(guard)
        internals.wait_for_saves(guard)
        print("id", guard.run_id)

    preempt.Guard.step = disturbed_step
    exec(python_blocks("docs/trackers.md")[-1], names)


def curve(folder):
    return [(point.step, point.value) for point in EventAccumulator(str(folder)).Reload().Scalars("loss")]


def test_one_unbroken_curve_across_a_warning_and_two_kills(sandbox):
    ids = set()

    def attempt(folder, step=0, signum=0, *, flushed=False, code):
        process = sandbox.call(run_the_manuals_script, step, signum, flushed, env={"PREEMPT_DIR": folder})
        assert process.wait() == code, process.output
        ids.update((folder, line) for line in process.output.splitlines() if line.startswith("id "))
        time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the second in their names.

    attempt("calm", code=0)
    attempt("rough", 7, signal.SIGUSR2, code=75)
    attempt("rough", 16, signal.SIGKILL, flushed=True, code=-9)
    attempt("rough", 31, signal.SIGKILL, code=-9)
    attempt("rough", code=0)
    points = curve(sandbox.folder / "rough/tensorboard")
    assert [step for step, _ in points] == list(range(1, 41))
    assert points == curve(sandbox.folder / "calm/tensorboard")
    assert len(ids) == len({run_id for _, run_id in ids}) == 2
