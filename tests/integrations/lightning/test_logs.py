"""`CSVLogger` and TensorBoard end with each step once, whatever was lost on the way."""

import csv
import os
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter

from preempt.integrations.lightning import PreemptCallback
from tests.integrations.lightning.conftest import PRELOAD
from tests.integrations.lightning.train import pl
from tests.support import internals
from tests.support.processes import calling

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(pl.LightningModule):
    def __init__(self, kill_at):
        super().__init__()
        self.kill_at, self.weight = kill_at, torch.nn.Parameter(torch.ones(1))

    def training_step(self, _batch):
        if self.global_step + 1 == self.kill_at:
            internals.wait_for_saves(self.trainer.callbacks[0].guard)
            self.loggers[1].experiment.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        self.log("late" if self.global_step > 6 else "loss", self.weight.sum())  # The table gains a column.
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, version, kill_at=None, epochs=3, run="run"):
    loggers = [
        pl.loggers.CSVLogger(folder, "csv", version, flush_logs_every_n_steps=1),
        pl.loggers.TensorBoardLogger(folder, "tb", version),
    ]
    loggers[0].log_hyperparams({"early": True})  # As many scripts do. It deletes the table that it finds.
    callbacks = [PreemptCallback(dir=run, save_every_steps=6), pl.callbacks.LearningRateMonitor("epoch")]
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=epochs, logger=loggers, callbacks=callbacks, log_every_n_steps=1, **quiet)
    trainer.fit(Model(kill_at), torch.utils.data.DataLoader(range(4)))
    for logger in loggers:
        logger.log_metrics({"tested": epochs}, trainer.global_step)
        logger.finalize("success")


def logged(folder):
    """The rows of all tables, and the points of all event files, with nothing purged."""
    tables = [path.read_text().splitlines() for path in Path(folder).rglob("metrics.csv")]
    rows = [{k: v for k, v in row.items() if v} for lines in tables for row in csv.DictReader(lines)]
    files = map(LegacyEventFileLoader, map(str, Path(folder).rglob("events.*")))
    events = [event for file in files for event in file.Load()]
    return rows, sorted((each.tag, e.step, each.simple_value) for e in events for each in e.summary.value)


@pytest.fixture
def run(sandbox):
    def run(*arguments, restarts=None):
        env = {} if restarts is None else internals.restart_env(sandbox.folder / "job", restarts)
        process = sandbox.python(*calling(fit, *arguments), env=env, preload=PRELOAD)
        assert process.wait() == (-9 if arguments[2] else 0), process.output

    return run


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    fit(folder, None, run=folder / "run")
    return logged(folder)


@pytest.mark.parametrize(
    ("folders", "version"), [("aaaa", None), ("aaaa", "fixed"), ("abcd", None)], ids=["same", "fixed", "new"]
)
@pytest.mark.soak_cases("same", "new")
def test_kills_before_and_after_the_first_save_leave_no_trace(folders, version, run, calm, sandbox):
    for restarts, (folder, kill_at) in enumerate(zip(folders, (4, 11, 9, None), strict=True)):
        run(f"logs/{folder}", version, kill_at, restarts=restarts)
    assert logged(sandbox.folder / "logs") == calm


def test_a_new_job_in_the_same_folder_drops_the_lost_steps_and_nothing_of_other_runs(run, calm, sandbox):
    run("logs", "fixed", 4)
    with SummaryWriter(sandbox.folder / "logs/tb/fixed") as writer:
        writer.add_scalar("~another run", 1.0, 2)
    run("logs", "fixed", None)
    assert logged(sandbox.folder / "logs") == (calm[0], [*calm[1], ("~another run", 2, 1.0)])


@pytest.mark.soak
def test_a_longer_job_keeps_what_the_first_one_logged_after_training(run, sandbox):
    for kill_at, epochs in ((None, 1), (6, 3), (None, 3)):
        run("logs", None, kill_at, epochs)
    rows, points = logged(sandbox.folder / "logs")
    assert [row["tested"] for row in rows if "tested" in row] == ["1", "3"]
    assert [int(row["step"]) for row in rows if "loss" in row] == list(range(8))
    assert [step for tag, step, _ in points if tag in ("loss", "tested")] == [*range(8), 4, 12]
