"""`ModelCheckpoint` ends with the right files, though its folder changes and attempts are lost."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from preempt import Preempted
from preempt.integrations.lightning import PreemptCallback
from tests.integrations.lightning.conftest import PRELOAD
from tests.integrations.lightning.train import pl
from tests.support import internals
from tests.support.events import send
from tests.support.processes import calling

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = [5.0, 1.0, 2.0, 3.0, 4.0, 6.0]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREEMPT_DIR", str(tmp_path / "run"))
    internals.pretend_restart(monkeypatch, tmp_path / "job")
    internals.pretend_each_guard_has_a_new_process(monkeypatch)


class Model(pl.LightningModule):
    """An epoch has two steps. It has no validation, which would bring saves of its own."""

    def __init__(self, scores, stop_at, die_at):
        super().__init__()
        self.scores, self.stop_at, self.die_at = scores, stop_at, die_at
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("epoch", torch.tensor(0))

    def training_step(self, _batch):
        self.epoch.fill_(self.current_epoch)
        self.log("score", self.scores[self.current_epoch], on_step=False, on_epoch=True)
        if self.global_step + 1 == self.stop_at:
            send("USR2")
        if self.global_step + 1 == self.die_at:
            raise ZeroDivisionError
        return self.weight.sum()

    def test_step(self, _batch):
        self.log("tested", float(self.epoch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def attempt(folder, *keeps, scores=SCORES, stop_at=None, die_at=None, epochs=6, **options):
    """Returns the epoch whose model `test(ckpt_path="best")` takes, or None if the fit is cut short."""
    callbacks = [pl.callbacks.ModelCheckpoint(folder, **each) for each in keeps or [{"monitor": "score"}]]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", **quiet, **options}
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[*callbacks, PreemptCallback()], **options)
    model, loader = Model(scores, stop_at, die_at), torch.utils.data.DataLoader(range(2 * trainer.world_size))
    try:
        trainer.fit(model, loader)
    except (Preempted, ZeroDivisionError):
        return None
    # Twice, since the first one loads the callbacks' state from that file.
    first, second = (trainer.test(model, loader, ckpt_path="best", verbose=False) for _ in range(2))
    assert first == second
    return first[0]["tested"]


def epochs_in(folder):
    """Of every file below `folder`, hidden ones included."""
    files = [path for path in Path(folder).rglob("*") if not path.is_dir()]
    return {str(path.relative_to(folder)): int(torch.load(path)["state_dict"]["epoch"]) for path in files}


KEEPS = {
    "the best": [{"monitor": "score"}],
    "fixed names": [{"monitor": "score", "filename": "best", "save_top_k": 2, "save_last": True}],
    "a link": [{"monitor": "score", "save_top_k": 3, "save_last": "link"}],
    "several callbacks": [{"monitor": "score", "filename": "best/{epoch}"}, {"save_top_k": -1}],
}


@pytest.mark.parametrize("case", KEEPS)
@pytest.mark.soak_cases("the best", "a link")
def test_the_last_folder_ends_as_an_undisturbed_runs(case, monkeypatch):
    keeps = KEEPS[case]
    attempt("out/1", *keeps, stop_at=5)
    attempt("out/2", *keeps, die_at=9)
    attempt("out/3", *keeps, stop_at=9)
    assert attempt("out/4", *keeps) == 1
    monkeypatch.setenv("PREEMPT_DIR", "calm-run")
    attempt("calm/4", *keeps)
    assert epochs_in("out") == epochs_in("calm")


@pytest.mark.parametrize("given", ["default_root_dir", "logger", "working folder"])
def test_a_folder_that_lightning_derives_may_change_too(given, tmp_path, monkeypatch):
    def run(name, **events):
        (folder := tmp_path / name).mkdir()
        monkeypatch.chdir(folder if given == "working folder" else tmp_path)
        logger = pl.loggers.CSVLogger(folder if given == "logger" else "logs")
        options = {"default_root_dir": folder} if given == "default_root_dir" else {"logger": logger}
        return attempt(None, **options, **events)

    run("first", stop_at=7)
    assert run("second") == 1
    assert [len(list((tmp_path / name).rglob("*.ckpt"))) for name in ("first", "second")] == [0, 1]


@pytest.mark.parametrize("filename", ["best", "{epoch}"])
@pytest.mark.parametrize("folders", ["aaa", "abc"])
def test_the_best_file_outlasts_a_lost_attempt_that_found_a_better_one(filename, folders, monkeypatch):
    monkeypatch.setenv("PREEMPT_ON_CHANGE", "continue")  # The list of scores counts as the training's data.
    keep = {"monitor": "score", "filename": filename}
    attempt(f"out/{folders[0]}", keep, stop_at=5)
    attempt(f"out/{folders[1]}", keep, scores=[5.0, 1.0, 0.5, 0.2, 9.0], die_at=9)
    assert attempt(f"out/{folders[2]}", keep) == 1
    assert list(epochs_in("out").values()) == [1]


def whole_job(folder, epochs):
    keep = {"monitor": "score", "filename": "best"}
    print("tested", attempt(folder, keep, scores=[5.0, 1.0, 2.0, 3.0, 0.5, 6.0], epochs=epochs))


def test_a_finished_run_keeps_its_files_when_it_is_started_again(sandbox):
    first, again, longer = (time.strftime(f"outputs/%Y-%m-%d/00-00-0{second}") for second in range(3))
    starts = [(first, "job", 0, 3, 1), (again, "job", 1, 3, 1), (longer, "new job", 0, 6, 4)]
    for folder, job, restarts, epochs, best in starts:
        env = {"PREEMPT_DIR": sandbox.folder / "run", **internals.restart_env(sandbox.folder / job, restarts)}
        process = sandbox.python(*calling(whole_job, folder, epochs), env=env, preload=PRELOAD)
        assert process.wait() == 0 and f"tested {best}" in process.output, process.output
    assert [epochs_in(sandbox.folder / each[0])["best.ckpt"] for each in starts] == [1, 1, 4]
    assert not (sandbox.folder / "run/fit-2").exists()


def test_another_runs_file_in_the_new_folder_is_neither_taken_nor_replaced():
    keep = {"monitor": "score", "filename": "best"}
    attempt("first", keep, stop_at=5)
    Path("second").mkdir()
    Path("second/best.ckpt").write_text("another run's")
    assert attempt("second", keep) == 1
    assert Path("second/best.ckpt").read_text() == "another run's"


def test_a_copy_of_a_run_leaves_the_original_its_files(monkeypatch):
    attempt("first", stop_at=5)
    monkeypatch.setenv("PREEMPT_DIR", shutil.copytree("run", "copy"))
    assert attempt("second") == 1
    assert epochs_in("first") == epochs_in("second")


def test_files_are_copied_where_they_cannot_be_linked(monkeypatch):
    def link(source, target, **options):
        if str(source).endswith(".ckpt"):
            raise OSError("Invalid cross-device link")
        stock(source, target, **options)

    stock = os.link
    attempt("first", stop_at=5)
    monkeypatch.setattr(os, "link", link)
    assert attempt("second") == 1


def rank_of_two(folder, scores, stop_at, die_at):
    keep = {"monitor": "score", "filename": "best", "save_last": True}
    events = {"scores": scores, "stop_at": stop_at, "die_at": die_at}
    print("tested", attempt(folder, keep, **events, devices=2, strategy="ddp"))


@pytest.mark.soak
def test_all_ranks_test_the_best_model(sandbox):
    def run(*arguments):
        env = {"PREEMPT_DIR": sandbox.folder / "run"}
        ranks = sandbox.ranks(*calling(rank_of_two, *arguments), size=2, env=env, preload=PRELOAD)
        ranks.wait()
        return ranks.output

    run("out/1", SCORES, 5, None)
    run("out/2", [5.0, 1.0, 0.5, 0.2, 9.0], None, 9)
    assert (output := run("out/3", SCORES, None, None)).count("tested 1.0") == 2, output
    assert epochs_in(sandbox.folder / "out") == {"3/best.ckpt": 1, "3/last.ckpt": 1}
