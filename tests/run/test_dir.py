"""The user's `dir`: variables in it, the user's files in it, and a requeued job that finds it gone."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch

from preempt import Config, Guard, Preempted, PreemptError
from preempt._job.state.job import current_job
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._run import history
from preempt.config import given
from tests.run.starts import train
from tests.support.docs import python_blocks

pytestmark = pytest.mark.usefixtures("starts")


@pytest.mark.parametrize("text", ["$SCRATCH/runs", "${SCRATCH}/runs", "$TILDE/runs"])
def test_variables_are_expanded(monkeypatch, text):
    monkeypatch.setenv("SCRATCH", str(Path.home() / "s"))
    monkeypatch.setenv("TILDE", "~/s")
    assert Config(dir=text).dir == Path.home() / "s/runs"
    assert given(Config(dir=text))["dir"] == Path(text)  # For the job to expand, not the submitter.


@pytest.mark.parametrize(
    ("text", "existing", "warned"),
    [
        ("cost$5/run", None, False),
        ("a$b/run", None, False),
        ("$UNSET/run", None, True),
        ("$EMPTY/run", None, True),
        ("my$SCRATCH/run", "my$SCRATCH", False),
        ("$SCRATCH/run", "$SCRATCH/run", True),
    ],
)
def test_a_dollar_that_is_meant_as_it_stands(monkeypatch, warnings, text, existing, warned):
    monkeypatch.setenv("SCRATCH", "elsewhere")
    monkeypatch.setenv("EMPTY", "")
    Path(existing or ".").mkdir(parents=True, exist_ok=True)
    train(dir=text)
    assert Path(text, "step-6").exists() and ("is taken as it is" in warnings()) == warned


@pytest.mark.parametrize("text", ["notes\n", "[1]", '{"run_id": "mine", "format": 1, "step": 9}\n'])
def test_the_users_files_are_left_as_they_are(starts, text):
    names = ["run.json", "preempt-run.json", "finished.json", "record.jsonl", "requests", "step-3"]
    Path("run").mkdir()
    for name in names:
        Path("run", name).write_text(text)
    began = []
    for _ in range(3):
        with starts():
            began.append(train(dir="run", stop_at=3)[1])
    assert began == [3, 6]
    assert {Path("run", name).read_text() for name in names} == {text}
    (found,) = history.read_all(history.find(Path("run")))
    assert (len(found.attempts), found.state) == (3, "finished") and found.run_id != "mine"


def test_a_file_that_the_script_writes_during_training_is_left_too():
    with Guard(dir="run") as guard:
        guard.resume()
        for name in ("run.json", "finished.json"):
            (guard.dir / name).write_text("mine")
        list(guard.epochs(1))
    assert Path("run/run.json").read_text() == Path("run/finished.json").read_text() == "mine"


@pytest.fixture
def slurm_start(starts, monkeypatch):
    """Sets the variables of a start of job 7. No Slurm answers."""

    def start(restarts, name="train"):
        starts.new_process()
        variables = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": name, "SLURM_RESTART_COUNT": restarts}
        for key, value in {**variables, "ENVIRONMENT": "BATCH", "PATH": ""}.items():
            monkeypatch.setenv(key, str(value))

    start(0)
    return start


def stopped(**options):
    with pytest.raises(Preempted) as stop:
        train(stop_at=3, **options)
    return stop.value.checkpoint.parent


@pytest.mark.parametrize(
    "gone", ["dir", "dir, and now another", "its own folder", "preempt-runs", "the notes too"]
)
def test_a_requeued_job_whose_folder_is_gone_is_an_error(slurm_start, gone):
    options = {} if gone in ("its own folder", "preempt-runs") else {"dir": "scratch/run"}
    folder = stopped(**options)
    shutil.rmtree("preempt-runs" if gone == "preempt-runs" else folder)
    if gone == "the notes too":
        shutil.rmtree("preempt-runs")
    slurm_start(1)
    for _ in range(2):  # The refusal leaves nothing that would pass for the run.
        with pytest.raises(PreemptError, match=f"its run {folder} is gone"):
            train(**({"dir": "node-2/run"} if "another" in gone else options))


def test_without_a_home_a_stop_still_leaves_its_note(slurm_start, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    shutil.rmtree(stopped(dir="run"))
    slurm_start(1)
    with pytest.raises(PreemptError, match="is gone"):
        train(dir="run")


def test_a_stalled_home_holds_nothing_up(slurm_start, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    shutil.rmtree(stopped(dir="run"))
    (note,) = tmp_path.glob("home/preempt/*/*/*.jsonl")
    note.unlink()
    os.mkfifo(note)  # Whoever opens it waits.
    slurm_start(1)
    try:
        with pytest.raises(PreemptError, match="is gone"):
            train(dir="run")
        assert train(dir="other", abandon_unfinished=True)[1] == 0
    finally:
        os.close(os.open(note, os.O_WRONLY | os.O_NONBLOCK))


def test_a_finished_run_leaves_nothing_in_the_home_folder(slurm_start, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    stopped(dir="run")
    assert len(list(tmp_path.glob("preempt/job-7-*"))) == 1
    slurm_start(1)
    train(dir="run")
    assert not list(tmp_path.glob("preempt/*"))


def test_a_training_tells_the_others_of_the_folder_that_it_has_taken(slurm_start):
    train(1)
    folder = stopped(seed=2)
    slurm_start(1)
    torch.manual_seed(2)
    with Guard() as guard:
        guard.resume(
            model=(model := torch.nn.Linear(2, 1)), optimizer=torch.optim.SGD(model.parameters(), 0.1)
        )
        live = fold(Journal(current_job()).read_this_start()).live_trainings
        assert [training["dir"] for training in live.values()] == [str(folder)]


def test_folders_that_a_job_may_do_without(slurm_start):
    train(dir="finished")
    with pytest.raises(KeyError), Guard(dir="given-up") as guard:
        guard.step()
        raise KeyError
    with pytest.raises(Preempted), Guard(dir="saves-itself") as guard:
        guard.request_stop()
        assert guard.should_stop()
    for name in ("finished", "given-up", "saves-itself"):
        shutil.rmtree(name)
    slurm_start(1)
    assert [train(dir=name)[1] for name in ("finished", "saves-itself", "not-begun")] == [0, 0, 0]


def test_a_job_that_was_renamed_finds_its_run(slurm_start):
    stopped()
    slurm_start(1, name="lr-0.1")
    Path("preempt-runs/lr-0.1-7").mkdir()
    Path("preempt-runs/lr-0.1-7/.marker").touch()
    assert train()[1] == 3


def test_a_second_training_in_one_dir_gets_a_subfolder():
    found = [train(data=data, dir="run") for data in (1.0, 0.5)]
    assert found == [train(data=data) for data in (1.0, 0.5)]
    assert Path("run/step-6").is_dir() and Path("run/train-2/step-6").is_dir()


@pytest.mark.parametrize("name", [None, "model"])
def test_a_second_guard_that_only_loads_needs_the_name_of_the_first(name):
    weights, model = train(dir="run", name=name)[0], torch.nn.Linear(2, 1)
    try:
        with Guard(dir="run", name=name) as guard:
            guard.resume(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    except PreemptError as error:
        assert name is None and "give both guards the same name" in str(error)
    else:
        assert model.weight.tolist() == weights


def test_a_new_job_that_skips_its_finished_folds_goes_on_with_the_others(starts):
    done = []
    for _ in range(2):
        starts.new_process()
        with contextlib.suppress(Preempted):
            for seed in range(len(done), 3):
                done.append(train(seed, dir="run", stop_at=3 if seed == 1 else None)[1])
    assert done == [0, 3, 0]


def test_the_manuals_script_makes_three_runs_and_refuses_another_learning_rate(sandbox):
    (code,) = python_blocks("docs/runs.md")
    script = sandbox.folder / "train.py"
    script.write_text(code)
    first = sandbox.python(script)
    assert first.wait() == 0, first.output
    assert sorted(os.listdir(sandbox.folder / "runs/demo")) == ["seed-0", "seed-1", "seed-2"]
    script.write_text(code.replace("lr=0.01", "lr=0.02"))
    second = sandbox.python(script)
    assert second.wait() == 1 and "lr was 0.01 and is 0.02 now" in second.output, second.output
