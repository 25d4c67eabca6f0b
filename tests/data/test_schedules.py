"""A plain loop's learning rate, when the run goes on with another batch size or more epochs."""

import pytest

from preempt.errors import PreemptError
from tests.script.stopping import Job

SCRIPT = """
from torch.optim.lr_scheduler import *

size, epochs, every = (int(os.environ.get(name, 1)) for name in ("SIZE", "EPOCHS", "EVERY"))
loader = torch.utils.data.DataLoader(X, size)
total, step, result = epochs * len(loader) // every, 0, []
scheduler = {scheduler}
with preempt.Guard() as guard:
    guard.resume(model=model, optimizer=optimizer{tracked})
    for epoch in {epochs}:
        for index, x in guard.batches(loader).enumerate():
            if (index + 1) % every:
                continue
            {before}
            learn(x, guard)
            result.append(optimizer.param_groups[0]["lr"])
            step += 1
            {after}
            guard.step()
        {below}
"""
FROM_THE_STEPS = {
    "cosine": "CosineAnnealingLR(optimizer, total)",
    "one cycle": "OneCycleLR(optimizer, 0.05, total)",
    "closure": "LambdaLR(optimizer, lambda step: 1 - step / total)",
    "sequence": "SequentialLR(optimizer, [LinearLR(optimizer, total_iters=2), "
    "CosineAnnealingLR(optimizer, total - 2)], [2])",
}
SET = 'optimizer.param_groups[0]["lr"] = 0.05 * '


def job_with(folder, scheduler="None", *, tracked=True, per_epoch=False, **lines):
    stepping = {} if scheduler == "None" else {"below" if per_epoch else "after": "scheduler.step()"}
    lines = {"before": "", "after": "", "below": "", "epochs": "guard.epochs(epochs)"} | stepping | lines
    return Job(folder, SCRIPT.format(scheduler=scheduler, tracked=", scheduler=scheduler" * tracked, **lines))


REFUSED = {
    **{name: {"scheduler": text} for name, text in FROM_THE_STEPS.items()},
    "untracked": {"scheduler": FROM_THE_STEPS["cosine"], "tracked": False, "epochs": "range(epochs)"},
    "a fixed number": {"scheduler": "CosineAnnealingLR(optimizer, 24)"},
    "by hand": {"before": SET + "(1 - step / total)"},
}


@pytest.mark.soak_cases("cosine", "one cycle", "sequence", "a fixed number")
@pytest.mark.parametrize("how", REFUSED)
def test_a_schedule_that_counts_steps_is_refused_and_the_run_is_unharmed(how, tmp_path):
    job = job_with(tmp_path, **REFUSED[how])
    assert job.run(10, SIZE=2, EPOCHS=4) is None
    with pytest.raises(PreemptError, match=r"had 6 batches and now has 12.*on_change='continue'"):
        job.run(SIZE=1, EPOCHS=4)
    assert job.steps() == 10
    assert job.run(SIZE=2, EPOCHS=4) == job_with(tmp_path, **REFUSED[how]).run(SIZE=2, EPOCHS=4)


def test_another_accumulation_is_refused_unless_it_makes_up_for_the_batch_size(tmp_path):
    job = job_with(tmp_path, FROM_THE_STEPS["cosine"])
    assert job.run(8, SIZE=2, EPOCHS=2) is None
    with pytest.raises(PreemptError, match="batches in a step"):
        job.run(SIZE=2, EVERY=2, EPOCHS=2)
    calm = job_with(tmp_path, FROM_THE_STEPS["cosine"]).run(SIZE=2, EPOCHS=2)
    assert job.run(SIZE=1, EVERY=2, EPOCHS=2)["result"] == calm["result"]


def test_on_change_continue_goes_on_from_the_same_fraction(tmp_path):
    job = job_with(tmp_path, FROM_THE_STEPS["one cycle"])
    job.run(8, SIZE=2, EPOCHS=2)
    rates = job.run(SIZE=1, EPOCHS=2, PREEMPT_ON_CHANGE="continue")["result"]
    assert rates[8:] == job_with(tmp_path, FROM_THE_STEPS["one cycle"]).run(SIZE=1, EPOCHS=2)["result"][16:]


FOLLOWS = {
    "no schedule": {},
    "for each epoch": {"scheduler": "CosineAnnealingLR(optimizer, epochs)", "per_epoch": True},
    "a warm-up that is over": {"scheduler": "LinearLR(optimizer, total_iters=len(loader))"},
    "by hand from the epoch": {"before": SET + "(1 - (epoch + index / len(loader)) / epochs)"},
}


@pytest.mark.parametrize("how", FOLLOWS)
def test_a_schedule_that_stays_right_goes_on(how, tmp_path):
    job = job_with(tmp_path, **FOLLOWS[how])
    job.run(8, SIZE=2, EPOCHS=3)
    calm = job_with(tmp_path, **FOLLOWS[how]).run(SIZE=1, EPOCHS=3)["result"]
    assert job.run(SIZE=1, EPOCHS=3)["result"][8:] == pytest.approx(calm[16:])


def test_a_run_that_ends_by_its_steps_keeps_them(tmp_path):
    how = {"after": "scheduler.step()\n            if step >= 14: break", "below": "if step >= 14: break"}
    job, calm = (job_with(tmp_path, "CosineAnnealingLR(optimizer, 14)", **how) for _ in range(2))
    job.run(8, SIZE=2, EPOCHS=9)
    assert job.run(SIZE=1, EPOCHS=9)["result"] == calm.run(SIZE=2, EPOCHS=9)["result"]


LONGER = {
    **{name: {"scheduler": text} for name, text in FROM_THE_STEPS.items()},
    "untracked": REFUSED["untracked"],
    "for each epoch": FOLLOWS["for each epoch"],
}


@pytest.mark.soak_cases("cosine", "one cycle", "closure", "for each epoch")
@pytest.mark.parametrize("how", LONGER)
def test_a_longer_job_gets_the_rates_of_the_longer_run(how, tmp_path):
    job = job_with(tmp_path, **LONGER[how])
    job.run(SIZE=4, EPOCHS=2)
    job.run(8, SIZE=4, EPOCHS=4)
    calm = job_with(tmp_path, **LONGER[how]).run(SIZE=4, EPOCHS=4)["result"]
    assert job.run(SIZE=4, EPOCHS=4)["result"][6:] == calm[6:]
