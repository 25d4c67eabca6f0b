"""A `predict` that runs again after a requeue leaves each batch once, and loses nothing else."""

import builtins
import contextlib
import os
import signal
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from preempt.integrations.lightning import PreemptCallback
from tests.integrations.lightning.conftest import PRELOAD
from tests.integrations.lightning.train import pl
from tests.support import internals
from tests.support.processes import calling

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}


class Model(pl.LightningModule):
    def __init__(self, dies_at=None, kills=False):
        super().__init__()
        self.dies_at, self.kills, self.weight = dies_at, kills, torch.nn.Parameter(torch.ones(1))

    def predict_step(self, batch, _index, dataloader_idx=0):
        if self.dies_at in batch.tolist():
            os.kill(os.getpid(), signal.SIGKILL) if self.kills else 1 / 0
        return int(batch)


class Appends(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, _trainer, _module, prediction, *_):
        self.write(prediction)

    def write_on_epoch_end(self, _trainer, _module, predictions, _indices):
        self.write(predictions)

    def write(self, prediction):
        is_new = not os.path.exists("out/rows")
        with Path("out/rows").open("a") as file:
            file.write(f"{'header ' if is_new else ''}{prediction}\n")


class StartsAnew(Appends):
    def on_predict_start(self, *_):
        Path("out/rows").write_text("")


class HoldsItsFile(Appends):
    def __init__(self):
        super().__init__()
        self.file = open("out/rows", "a")  # noqa: SIM115

    def on_predict_start(self, *_):
        print("header", file=self.file)

    def write(self, prediction):
        print(prediction, file=self.file)

    def on_predict_end(self, *_):
        self.file.close()


class AppendsArrays(Appends):
    def write(self, prediction):
        with open("out/rows", "ab") as file:
            np.save(file, np.full(9, prediction))


class MakesFiles(Appends):
    def write(self, prediction):
        Path(f"out/{uuid.uuid4()}").write_text(str(prediction))
        torch.save(prediction, f"out/{uuid.uuid4()}.pt")


class PassesOverRows(Appends):
    def __init__(self):
        super().__init__()
        self.done = set(rows()) if os.path.exists("out/rows") else set()

    def write(self, prediction):
        if str(prediction) not in self.done:
            super().write(prediction)


WRITERS = {each.__name__: each for each in (Appends, StartsAnew, HoldsItsFile, AppendsArrays, MakesFiles)}
WRITERS |= {"PassesOverRows": PassesOverRows, "at the end": lambda: Appends("batch_and_epoch")}


def predict(writer, *data, dies_at=None, kills=False, **options):
    trainer = pl.Trainer(callbacks=[writer, PreemptCallback()], **QUIET, **options)
    with contextlib.suppress(ZeroDivisionError):
        return trainer.predict(Model(dies_at, kills), [DataLoader(each) for each in data])


def rows(folder="."):
    return Path(folder, "out/rows").read_text().removeprefix("header ").split()


def outputs():
    return sorted(str(torch.load(p) if p.suffix else p.read_bytes()) for p in Path("out").iterdir())


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(restarts, job="job", folder="."):
        (tmp_path / folder / "out").mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        internals.pretend_restart(monkeypatch, tmp_path / job, restarts)

    return start


@pytest.mark.parametrize("kind", WRITERS)
def test_each_batch_is_written_once_and_all_are_returned(kind, start):
    data, stock_open = (range(3), range(3, 6)), builtins.open
    start(0, "calm job", "calm")
    predict(WRITERS[kind](), *data)
    expected = outputs()
    for restarts, dies_at in enumerate((4, 2, None, None)):  # The third start completes.
        start(restarts)
        returned = predict(WRITERS[kind](), *data, dies_at=dies_at)
    assert (outputs(), returned) == (expected, [[0, 1, 2], [3, 4, 5]])
    assert builtins.open is stock_open


def test_rows_from_before_the_job_and_from_its_other_calls_stay(start):
    start(0, "earlier job")
    predict(Appends(), range(2))
    for restarts, dies_at in enumerate(((None, 1), (1,), (None, None))):
        start(restarts)
        for each in dies_at:
            predict(Appends(), range(2), dies_at=each)
    assert rows() == ["0", "1"] * 3


def test_a_call_that_the_script_passes_over_keeps_its_rows(start):
    start(0)
    predict(Appends(), range(2))
    predict(Appends(), range(2, 4), dies_at=3)
    start(1)
    predict(Appends(), range(2, 4))
    assert rows() == ["0", "1", "2", "3"]


def test_a_finished_call_with_the_same_data_and_another_file_keeps_it(start):
    class ToItsFile(Appends):
        def __init__(self, path):
            super().__init__()
            self.path = Path(path)

        def write(self, prediction):
            with self.path.open("a") as file:
                file.write(str(prediction))

    start(0)
    predict(ToItsFile("out/a"), range(3))
    predict(ToItsFile("out/b"), range(3), dies_at=2)
    start(1)
    predict(ToItsFile("out/b"), range(3))
    assert [Path("out", name).read_text() for name in "ab"] == ["012", "012"]


def test_a_script_that_goes_on_with_the_remaining_samples_keeps_its_rows(start):
    start(0)
    predict(Appends(), range(4), dies_at=2)
    start(1)
    predict(Appends(), range(len(rows()), 4))
    assert rows() == ["0", "1", "2", "3"]


def test_a_file_that_the_script_has_begun_anew_is_not_cut(start):
    for restarts, (title, dies_at) in enumerate((("node-9", 3), ("node-100", None))):
        start(restarts)
        Path("out/rows").write_text(f"{title}\n")
        predict(Appends(), range(4), dies_at=dies_at)
    assert rows() == ["node-100", "0", "1", "2", "3"]


def test_the_rows_of_another_job_are_never_cut(start):
    start(0)
    predict(Appends(), range(2), dies_at=1)
    Appends().write("foreign")
    start(1)
    predict(Appends(), range(2))
    assert "foreign" in rows()


def rank_of_two(dies_at):
    os.makedirs("out", exist_ok=True)
    predict(Appends(), range(8), dies_at=dies_at, kills=True, devices=2, strategy="ddp")


@pytest.mark.soak
def test_ranks_that_share_a_file_are_killed(sandbox):
    for restarts, dies_at in enumerate((5, None)):
        env = internals.restart_env(sandbox.folder / "job", restarts)
        ranks = sandbox.ranks(*calling(rank_of_two, dies_at), size=2, env=env, preload=PRELOAD)
        assert (ranks.wait() == [0, 0]) == (dies_at is None), ranks.output
    assert sorted(row for row in rows(sandbox.folder) if row != "header") == list("01234567")


def test_a_writer_that_skips_what_a_variable_lists_as_done_keeps_its_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = Path("rows")
    rows.touch()

    class Skips(Appends):
        def write(self, prediction):
            if prediction not in done:
                with rows.open("a") as file:
                    print(prediction, file=file)

    for restart, dies_at in enumerate((3, None)):
        internals.pretend_restart(monkeypatch, "job", restart)
        done = set(map(int, rows.read_text().split()))
        with contextlib.suppress(ZeroDivisionError):
            trainer = pl.Trainer(callbacks=[Skips(), PreemptCallback()], **QUIET)
            trainer.predict(Model(dies_at), DataLoader(range(5)))
    assert rows.read_text().split() == list("01234")
