"""Under both trainers: a run that goes on with another size, for longer, or after it has ended early."""

import collections
import importlib.util
import json
from pathlib import Path

import pytest

from preempt.errors import PreemptError
from tests.integrations import lengths_job
from tests.integrations.lengths_job import SAMPLES, train
from tests.support.processes import HUGGING_FACE, pack

PRELOAD = {"transformers": HUGGING_FACE, "lightning": ("preempt.integrations.lightning",)}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=PRELOAD)
def framework(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs {request.param}")
    return request.param


@pytest.fixture
def play(sandbox):
    """Runs a story in a process of its own, since the frameworks leave much behind."""

    def run(story, framework):
        process = sandbox.call(lambda: story(framework), preload=PRELOAD[framework])
        assert process.wait(300) == 0, process.output

    return run


def assert_three_epochs(*jobs):
    seen = collections.Counter(sample for job in jobs for sample in job["samples"])
    assert seen == dict.fromkeys(range(SAMPLES), 3)


@pytest.mark.soak_cases("lightning-one cycle", "lightning-closure")
@pytest.mark.parametrize(
    ("framework", "schedule"),
    [("transformers", "linear"), *(("lightning", name) for name in ("one cycle", "cosine", "closure"))],
    indirect=["framework"],
)
def test_other_batches_again_and_again_train_all_epochs_at_the_new_sizes_rates(framework, schedule, play):
    def story(framework):
        small = train(framework, f"{schedule}-2", size=2, schedule=schedule)["rates"]
        large = train(framework, f"{schedule}-8", size=8, schedule=schedule)["rates"]
        jobs = [
            train(framework, schedule, schedule=schedule, **how)
            for how in (
                {"size": 4, "stop_at": 2},
                {"size": 2, "stop_at": 10},  # The end of the first epoch.
                {"size": 4, "every": 2, "stop_at": 12},
                {"size": 8, "stop_at": 14},
                {"size": 8},
                {"size": 2, "on_change": "continue"},  # The run has finished, so it would be refused.
            )
        ]
        assert_three_epochs(*jobs)
        assert jobs[1]["rates"] == small[4:12]
        assert jobs[2]["rates"] + jobs[3]["rates"] + jobs[4]["rates"] == large[3:]
        assert jobs[5]["step"] == jobs[4]["step"] == 16

    play(story, framework)


@pytest.mark.soak
def test_a_run_in_steps_keeps_them_and_a_longer_job_gets_the_longer_schedule(framework, play):
    def story(framework):
        how = {"steps": 14, "epochs": 99}
        rates = train(framework, "steps", stop_at=4, **how)["rates"]
        rates += train(framework, "steps", size=12, stop_at=9, **how)["rates"]
        rates += train(framework, "steps", size=12, **how)["rates"]
        assert rates == train(framework, "calm", **how)["rates"]
        train(framework, "longer", epochs=1)
        assert train(framework, "longer")["rates"] == train(framework, "whole")["rates"][6:]

    play(story, framework)


def test_a_run_that_has_ended_early_stays_ended(framework, play):
    def story(framework):
        first = train(framework, epochs=9, patience=1)
        assert first["step"] == 12 and first["best"]
        assert train(framework, epochs=9, patience=1) == first | {"rates": [], "samples": []}
        with pytest.raises(PreemptError, match="has trained no step"):
            train(framework, epochs=20, size=2, patience=1)
        assert train(framework, epochs=9, patience=1) == first | {"rates": [], "samples": []}
        assert train(framework, epochs=9, patience=3)["step"] == 24

        assert train(framework, "own", end_at=4)["step"] == 4
        assert train(framework, "own", end_at=4)["rates"] == []
        assert train(framework, "own", on_change="continue")["step"] > 12

    play(story, framework)


@pytest.mark.soak
@pytest.mark.parametrize("framework", ["lightning"], indirect=True)
def test_lightning_refuses_what_cannot_follow_and_treats_max_time_as_a_limit(framework, play):
    def story(framework):
        for schedule, problem in (("fixed", "fixed number of steps"), ("by hand", "jumps")):
            train(framework, schedule, schedule=schedule, stop_at=9)
            with pytest.raises(PreemptError, match=f"had 6 steps and now has 12.*{problem}"):
                train(framework, schedule, schedule=schedule, size=2)
            assert len(train(framework, schedule, schedule=schedule)["rates"]) == 9
        last = train(framework, "endless", schedule="endless", stop_at=9)["rates"][-1]
        assert train(framework, "endless", schedule="endless", size=2)["rates"][0] == last * 0.9

        how = {"epochs": 10_000, "schedule": "endless"}
        timed = train(framework, "timed", max_time={"seconds": 0.5}, **how)
        assert not train(framework, "timed", max_time={"seconds": 0.5}, **how)["rates"]
        later = train(framework, "timed", steps=timed["step"] + 1, max_time={"hours": 1}, **how)
        assert len(later["rates"]) == 1

    play(story, framework)


@pytest.mark.soak
def test_more_ranks_and_then_fewer(framework, sandbox):
    def job(size, **how):
        options = pack({"framework": framework, "size": 2, **how})
        ranks = sandbox.ranks(Path(lengths_job.__file__), options, size=size, preload=PRELOAD[framework])
        assert ranks.wait(300) == [0] * size, ranks.output
        return [json.loads((sandbox.folder / f"results-{rank}.json").read_text()) for rank in range(size)]

    one, two, three = job(1, stop_at=4), job(2, stop_at=11), job(1)
    assert sum(len(rank["samples"]) for rank in one + two + three) == 3 * SAMPLES
    assert two[0]["rates"] == job(2, name="two")[0]["rates"][2:9]
    assert three[0]["rates"] == job(1, name="one")[0]["rates"][18:]
