"""A Lightning in which every private name that we use is gone, and a fit with `exact=false`."""

import atexit
import re
import shutil
import time
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from preempt import Preempted
from preempt.integrations._lightning import private
from preempt.integrations.lightning import PreemptCallback
from tests.integrations.lightning.conftest import TRAIN, needs_newest
from tests.support import renamed
from tests.support.events import at
from tests.support.jobs import recorded, results, send

OF_OTHER_PACKAGES = {
    "_base",
    "_defaults",
    "_update_count",
    "_computed",
    "_forward_cache",
    "_resolve_process_group",
}
NAMES = (
    set(re.findall(r"[.\":] ?(_[a-zA-Z][a-z]\w+)", Path(private.__file__).read_text())) - OF_OTHER_PACKAGES
)
NAMES |= {"_group", "_experiment", "_iterator", "register_signal_handlers", "on_advance_start", "has_reset"}


@pytest.fixture(scope="module", params=[pytest.param("newer", marks=needs_newest)])
def newer(tmp_path_factory):
    """train.py, beside the Lightning that it then imports."""
    folder = tmp_path_factory.mktemp("newer")
    renamed.install("lightning", NAMES, folder)
    return shutil.copy(TRAIN, folder)


@pytest.mark.parametrize(
    "path",
    [
        "loops._TrainingEpochLoop._should_check_val_fx",
        pytest.param("loops._TrainingEpochLoop._broadcast_sigterm_tensor", marks=needs_newest),
        "trainer.call._call_callback_hooks",
        "trainer.connectors.logger_connector.result._Sync",
        "strategies.launchers.subprocess_script._SubprocessScriptLauncher._call_children_scripts",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_one_missing_name_is_found(monkeypatch, path):
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    assert private.missing(trainer) == []
    monkeypatch.delattr(f"lightning.pytorch.{path}")
    assert {each.rpartition(".")[2] for each in private.missing(trainer)} == {path.rpartition(".")[2]}


@pytest.mark.soak
def test_a_job_survives_an_upgrade_and_its_repair(job, newer):
    job.run(send("USR2", 2), codes=[75, 75])
    spec = job.spec(send("TERM", 7, attempt=1))
    ranks = job.sandbox.ranks(newer, spec)
    assert ranks.wait() == [143, 143], ranks.output
    assert ranks.output.count("public hooks only") == 1
    assert job.steps("resume") == [0, 2] and job.steps("stop") == [2, 7]
    job.run(codes=[0, 0])
    assert job.steps("resume")[-1] == 7
    assert [(each["steps"], each["epochs"]) for each in results(job.sandbox.folder)] == [(12, 3)] * 2


@pytest.mark.soak
def test_forked_ranks_stop_and_finish(job, newer):
    def attempt(*events):
        spec = job.spec(*events, trainer={"strategy": "ddp_fork", "devices": 2})
        return job.sandbox.python(newer, spec)

    first = attempt(send("USR2", 6))
    assert first.wait() == 75, first.output
    second = attempt()
    assert second.wait() == 0, second.output
    assert job.steps("resume") == [0, 6]
    assert job.events("end", "outcome", "step") == [("stopped", 6), ("finished", 12)]


def test_without_exactness_a_fit_resumes_on_unpatched_loaders(job):
    def is_unpatched(_me):
        assert not hasattr(torch.utils.data.dataloader._BaseDataLoaderIter.__init__, "__wrapped__")

    options = {"exact": False}
    job.run(at(2, is_unpatched), send("USR2", 6), codes=[75], options=options)
    assert "lacks" not in job.run(codes=[0], options=options)
    (result,) = results(job.sandbox.folder)
    for epoch in range(3):
        batches = [row[6] for row in result["trace"] if row[:2] == ["batch", epoch]]
        assert len({index for batch in batches for index in batch}) == 16 == 4 * len(batches)


def test_another_mode_goes_on_without_its_patch(job, newer):
    process = job.sandbox.python(newer, job.spec(options={"mode": "lightning"}, epochs=1))
    assert process.wait() == 0, process.output
    assert process.output.count("whatever mode=lightning says") == 1
    assert job.events("end", "outcome", "step") == [("finished", 4)]


@pytest.fixture
def one_name_is_gone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(private, "_OTHER_PATHS", ("_no_such_name",))


@pytest.mark.filterwarnings("ignore")
def test_a_cli_job_with_callbacks_of_its_model_stops_and_comes_back(one_name_is_gone):
    class Model(BoringModel):
        def configure_callbacks(self):
            return [lightning.pytorch.callbacks.LambdaCallback()]

        def on_train_batch_start(self, *_):
            if self.global_step == 1:
                callback.guard.request_stop()

    def fit():
        logger = lightning.pytorch.loggers.CSVLogger("logs", version=0)
        trainer = {"callbacks": [callback], "max_steps": 4, "accelerator": "cpu", "logger": False}
        cli = LightningCLI(Model, trainer_defaults=trainer, run=False, args=[], seed_everything_default=False)
        cli.trainer.logger = logger
        cli.trainer.fit(cli.model)
        return cli.trainer.global_step

    callback = PreemptCallback(dir="run")
    with pytest.raises(Preempted):
        fit()
    assert Path("logs/lightning_logs/version_0/config.yaml").exists()
    assert (fit(), recorded("run", "resume", "step")) == (4, [0, 2])


@pytest.mark.soak
def test_ranks_that_lightning_starts_are_not_killed_at_a_stop(job):
    def outlasts_the_watch(_me):
        atexit.register(time.sleep, 6)  # Lightning looks at its children's exit codes every 5 s.

    def loses_a_name(_me):
        private._OTHER_PATHS = ("_no_such_name",)

    events = at(2, outlasts_the_watch, rank=0), send("USR2", 3)
    process = job.launch(*events, strategy="ddp", before=loses_a_name)
    assert process.wait() == 75, process.output
    assert process.output.count("public hooks only") == 1
