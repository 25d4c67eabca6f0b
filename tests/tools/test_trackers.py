import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.docs import python_blocks

# The manual's script as it stands, with a signal placed after one step's point has reached the disk.
MISHAP = """
import os, sys, preempt
real_step = preempt.Guard.step
def step(self):
    if self.steps + 1 == int(sys.argv[1]):
        sys.argv[3:] and writer.flush()
        os.kill(os.getpid(), int(sys.argv[2]))
    real_step(self)
    self._life.saver.wait()
    print("id", self.run_id)
preempt.Guard.step = step
"""


def curve(folder):
    return [(point.step, point.value) for point in EventAccumulator(str(folder)).Reload().Scalars("loss")]


def test_one_unbroken_curve_across_a_warning_and_two_kills(sandbox):
    (script := sandbox.folder / "train.py").write_text(MISHAP + python_blocks("docs/trackers.md")[0])
    ids = set()

    def attempt(folder, *mishap, code):
        process = sandbox.python(script, *mishap, env={"PREEMPT_DIR": folder})
        assert process.wait() == code, process.output
        ids.update((folder, line) for line in process.output.splitlines() if line.startswith("id "))
        time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the second in their names.

    attempt("calm", 0, code=0)
    attempt("rough", 7, 12, code=75)
    attempt("rough", 16, 9, "flushed", code=-9)
    attempt("rough", 31, 9, code=-9)
    attempt("rough", 0, code=0)
    points = curve(sandbox.folder / "rough/tensorboard")
    assert [step for step, _ in points] == list(range(1, 41))
    assert points == curve(sandbox.folder / "calm/tensorboard")
    assert len(ids) == len({run_id for _, run_id in ids}) == 2
