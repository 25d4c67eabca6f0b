"""A run that the script has ended by itself stays ended in a new job, unless its limit is higher now."""

import pytest

from preempt import PreemptError
from tests.script.stopping import Job, guarded
from tests.support import internals

ABOVE = """
class Stopper:
    calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls >= 2


limit, stopper, step, bad, done = int(os.environ["LIMIT"]), Stopper(), 0, 0, False
"""
PASS = """
    for x in guard.batches(loader):
        learn(x, guard)
        step += 1
        guard.step()"""
AT_THE_LIMIT = """
        if step >= limit:
            done = True
            break"""
PATIENCE = """
    bad += 1
    if bad >= limit:
        break"""
VALIDATION = """
for x in guard.batches(X, name="validation"):
    x.sum()"""
LOOPS = {
    "patience in guard.epochs": "for epoch in guard.epochs(9):" + PASS + PATIENCE,
    "patience in a range": "for epoch in range(9):" + PASS + PATIENCE,
    "a flag in a while": "while not done and step < 50:" + PASS + AT_THE_LIMIT,
    "a flag in a range": "for epoch in range(9):" + PASS + AT_THE_LIMIT + "\n    if done:\n        break",
    "batches alone": "if True:" + PASS.replace("loader", "loader, until_step=99") + AT_THE_LIMIT,
    "steps in a range": "for t in range(99):\n    learn(X, guard)\n    guard.step()" + PATIENCE,
    "patience in a while": "while True:" + PASS + PATIENCE,
    "a while and a validation": "while step < 3 * limit:" + PASS + "\n    bad += 1" + VALIDATION,
    "no break in a range": "for epoch in range(limit):" + PASS,
}


def job_with(loops, folder):
    return Job(folder, guarded(loops, ABOVE, "result = step, bad, guard.steps"))


@pytest.mark.soak_cases("a flag in a while", "steps in a range", "patience in a while", "batches alone")
@pytest.mark.parametrize("shape", LOOPS)
def test_a_new_job_trains_on_only_if_the_limit_is_higher(shape, tmp_path):
    job = job_with(LOOPS[shape], tmp_path)
    first = job.run(LIMIT=2)
    assert job.run(LIMIT=2) == first
    assert job.run(LIMIT=2) == first
    assert job.run(LIMIT=4) == job_with(LOOPS[shape], tmp_path).run(LIMIT=4)


@pytest.mark.parametrize("epochs", ["guard.epochs", "range"])
def test_a_stopper_is_not_asked_again_and_only_on_change_overrules_it(epochs, tmp_path):
    job = job_with(f"for epoch in {epochs}(limit):" + PASS + "\n    if stopper():\n        break", tmp_path)
    first = job.run(LIMIT=5)
    assert first["result"] == [6, 0, 6]
    assert job.run(LIMIT=5) == first
    with pytest.raises(PreemptError, match="has trained no step"):
        job.run(LIMIT=9)
    assert job.run(LIMIT=9, PREEMPT_ON_CHANGE="continue")["result"] == [9, 0, 9]


def test_a_break_in_one_loop_does_not_end_the_next(tmp_path):
    first = "if True:" + PASS + "\n        break"
    job = job_with(first + PASS.replace("(loader)", "(loader, until_step=5)"), tmp_path)
    assert job.run(LIMIT=0)["result"] == [5, 0, 5]


def test_a_break_that_ends_each_pass_adds_no_step_in_a_new_job(tmp_path):
    job = job_with("for epoch in range(2):" + PASS + "\n        if step:\n            break", tmp_path)
    assert job.run(LIMIT=0) == job.run(LIMIT=0)


@pytest.mark.parametrize("validation", ["", VALIDATION])
@pytest.mark.parametrize("passes", [1, 2])
def test_passes_with_no_loop_around_them_are_not_repeated_in_a_new_job(passes, validation, tmp_path):
    job = job_with("if True:" + PASS * passes + validation, tmp_path)
    first = job.run(LIMIT=0)
    assert first["result"] == [3 * passes, 0, 3 * passes]
    assert job.run(LIMIT=0) == job.run(LIMIT=0) == first


@pytest.mark.parametrize("steps", ["for epoch in guard.epochs(2):" + PASS, "if True:" + PASS])
def test_a_finished_job_that_is_started_again_draws_the_same_data_and_goes_on_alike(steps, tmp_path):
    loops = "loader = torch.randn(3, 4, 4)\n" + steps
    job = Job(tmp_path, guarded(loops, ABOVE, "result = loader, torch.rand(())"))
    first = job.run(LIMIT=0, **internals.restart_env(tmp_path / "job"))
    assert job.run(LIMIT=0, **internals.restart_env(tmp_path / "job", 1)) == first


def test_a_run_that_a_clock_has_ended_goes_on(tmp_path):
    job = job_with(
        "for epoch in guard.epochs(9):" + PASS + "\n    if time.time() > 0:\n        break", tmp_path
    )
    assert [job.run(LIMIT=0)["result"][0] for _ in range(2)] == [3, 6]
