"""One rank, in this process: files, folders, modes, and everything around `fit`."""

import os
import pickle
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from preempt import Preempted, PreemptError
from preempt._base.waits import waits
from preempt._run import record
from preempt.integrations.lightning import PreemptCallback
from tests.integrations.lightning import train
from tests.integrations.lightning.conftest import PRELOAD, TRAIN
from tests.integrations.lightning.train import Data, Model, pl
from tests.support import internals
from tests.support.docs import python_blocks
from tests.support.events import Scenario, awaits, awaits_save, raises
from tests.support.jobs import at, recorded, results, send

pytestmark = pytest.mark.filterwarnings("ignore")
IN_SLURM = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(*events, training=0, **spec):
    return train.train(Scenario({"events": events, "epochs": 2, "options": {"dir": "run"}, **spec}), training)


def stopped(*events, **spec):
    with pytest.raises(Preempted) as caught:
        fit(*events, **spec)
    return caught.value


def batches(trainer):
    return [row[6] for row in trainer.lightning_module.trace if row[0] == "batch"]


def calm(**spec):
    fit(result="calm", stock=True, objects=lambda: {"logger": False, "default_root_dir": "calm"}, **spec)
    return results(".", "calm")


def test_the_checkpoint_is_an_ordinary_lightning_file_taken_after_an_optimizer_step():
    stop = stopped(send("USR2", 1), trainer={"accumulate_grad_batches": 3})
    path = stop.checkpoint / "lightning.ckpt"
    saved = torch.load(path, weights_only=True)
    assert (stop.code, stop.step, stop.checkpoint.name, saved["global_step"]) == (75, 1, "step-1", 1)
    assert saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]["completed"] == 3
    assert torch.equal(Model.load_from_checkpoint(path).head.weight, saved["state_dict"]["head.weight"])
    assert fit(stock=True, ckpt_path=path, monitor=None).current_epoch == 2


def test_a_notice_at_the_last_step_lets_training_finish():
    assert fit(send("USR2", 8), trainer={"limit_val_batches": 0}, monitor=None).global_step == 8
    assert Path("run/finished.json").exists()


@pytest.mark.parametrize(("size", "interval", "step"), [(2, 3, 1), (3, 2, 2)])
def test_a_validation_inside_accumulation_has_the_last_step_saved_first(size, interval, step):
    spec = {"trainer": {"accumulate_grad_batches": size, "val_check_interval": interval}}
    in_that_step = {"when": lambda me: me.trainer.global_step == step}
    with pytest.raises(ZeroDivisionError):
        fit(at("validation", awaits_save(step), raises(ZeroDivisionError), **in_that_step), **spec)
    fit(**spec)
    assert results(".") == calm(**spec)


@pytest.mark.parametrize(("save_s", "saved"), [(0, [4, 8]), (999, [4])])
def test_a_save_that_is_slower_than_the_validations_is_not_made_before_them(save_s, saved):
    fit(at(5, lambda me: internals.pretend_saves_take(me.guard, save_s)))
    assert [event["step"] for event in record.read(Path("run")) if event.get("kind") == "periodic"] == saved


def test_with_no_setting_a_save_comes_due(monkeypatch):
    monkeypatch.setattr(waits, "save_gap_s", 0.2)
    fit(at(2, awaits(internals.notice_is_pending)))
    assert recorded("run", "save", "kind", "step")[0] in [("periodic", step) for step in (1, 2, 3)]
    assert results(".") == calm()


def test_its_own_checkpoint_outranks_ckpt_path():
    fit(stock=True, epochs=1).save_checkpoint("first.ckpt")
    assert stopped(send("USR2", 6), ckpt_path="first.ckpt").checkpoint.name == "step-6"
    Path("first.ckpt").unlink()
    trainer = fit(ckpt_path="first.ckpt")
    assert (Path(trainer.ckpt_path).parent.name, trainer.global_step) == ("step-6", 8)


def test_a_stateful_loader_goes_on_from_ckpt_path_as_it_would_without_the_callback():
    spec = {"stateful": True, "monitor": None}
    fit(at(3, lambda me: me.trainer.save_checkpoint("first.ckpt")), stock=True, **spec)
    stopped(send("USR2", 3), ckpt_path="first.ckpt", **spec)
    stopped(send("USR2", 4, attempt=1), ckpt_path="first.ckpt", **spec)
    trainers = [fit(ckpt_path="first.ckpt", stock=stock, **spec) for stock in (False, True)]
    assert batches(trainers[0]) == batches(trainers[1])


def test_lightnings_own_checkpoints_still_hold_a_stateful_loaders_position():
    def rest(name, **spec):
        every = pl.callbacks.ModelCheckpoint(name, "{step}", every_n_train_steps=2, save_top_k=-1)
        common = {"stateful": True, "monitor": None, "epochs": 1}
        fit(callbacks=lambda: [every], trainer={"enable_checkpointing": True}, **common, **spec)
        return batches(fit(stock=True, ckpt_path=f"{name}/step=2.ckpt", **common))

    assert rest("guarded") == rest("stock", stock=True)


def test_a_save_from_a_hook_is_refused():
    with pytest.raises(PreemptError, match="picks the safe points"):
        fit(at(2, lambda me: me.guard.save()))


def test_another_jobs_hpc_checkpoint_is_not_picked_up(monkeypatch):
    fit(stock=True, epochs=1).save_checkpoint("hpc_ckpt_1.ckpt")
    for name, value in IN_SLURM.items():
        monkeypatch.setenv(name, value)
    assert fit(stock=True).ckpt_path.endswith("hpc_ckpt_1.ckpt")
    Path("hpc_ckpt_old.ckpt").touch()  # Lightning's search fails on this name.
    trainer = fit()
    assert trainer.ckpt_path is None
    model = trainer.lightning_module
    model.predict_step = lambda batch: signal.getsignal(signal.SIGUSR1)
    assert trainer.predict(model, DataLoader(range(1))) == [signal.SIG_DFL]
    assert trainer.ckpt_path is None


def test_a_dirpath_built_from_the_loggers_folder_follows_it():
    def attempt(*events):
        torch.manual_seed(0)
        logger = pl.loggers.CSVLogger("logs")
        keep = pl.callbacks.ModelCheckpoint(f"{logger.log_dir}/kept", monitor="val", save_top_k=2)
        callbacks = [keep, PreemptCallback(dir="run")]
        pl.Trainer(max_epochs=2, logger=logger, callbacks=callbacks).fit(Model({"events": events}), Data({}))
        return keep

    with pytest.raises(Preempted):
        attempt(send("USR2", 6))
    folders = [Path(path).parent for path in attempt().best_k_models]
    assert folders == [Path("logs/lightning_logs/version_0/kept").resolve()] * 2


def test_lightning_cli_resumes(monkeypatch):
    def attempt(*events):
        callback = {"class_path": f"{PreemptCallback.__module__}.PreemptCallback"}
        trainer = {"max_epochs": 2, "callbacks": [{**callback, "dict_kwargs": {"dir": "run"}}]}
        OmegaConf.save({"trainer": trainer, "model": {"spec": {}}, "data": {"spec": {}}}, "job.yaml")

        class Eventful(Model):
            def setup(self, stage):
                self.spec = {"events": events}

        torch.manual_seed(0)
        return LightningCLI(Eventful, Data, seed_everything_default=False).trainer

    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config=job.yaml"])
    with pytest.raises(Preempted):
        attempt(send("USR2", 2))
    assert (len(batches(trainer := attempt())), trainer.global_step) == (8, 8)
    assert recorded("run", "resume", "step") == [0, 2]
    assert [path.parent.name for path in Path().glob("lightning_logs/*/config.yaml")] == ["version_0"]


def test_a_longer_job_goes_on_from_the_final_checkpoint(job):
    job.run(codes=[0], epochs=2)
    assert "starts at step 8" in job.finishes_exactly(1, epochs=3, resumes_at=8)


def test_two_fits_keep_apart_and_an_early_stopped_one_is_not_trained_again(job):
    spec = {"trainings": 2, "epochs": 9, "early": {"patience": 1, "min_delta": 9}}
    job.run(send("USR2", 3, training=1), codes=[75], env=internals.restart_env(job.dir), **spec)
    output = job.finishes_exactly(1, env=internals.restart_env(job.dir, 1), **spec)
    assert "nothing is left to do" in output
    assert [line for line in output.splitlines() if "starts at" in line] == ["rank 0 starts at step 3"]


def test_one_trainer_can_fit_again_and_is_otherwise_left_alone():
    def story(spec):
        trainer = train.train({"epochs": 1, **spec})
        trainer.fit_loop.max_epochs = 2
        trainer.fit(trainer.lightning_module, Data(spec))
        model, loader = trainer.lightning_module, DataLoader(train.Noisy(4), batch_size=2)
        model.predict_step = lambda batch: len(batch)
        results = trainer.validate(model, loader, verbose=False), trainer.predict(model, loader)
        return results, model.trace, signal.getsignal(signal.SIGUSR2)

    assert story({"options": {"dir": "run"}}) == story({"stock": True})
    assert Path("run/step-4").is_dir() and Path("run/fit-2/step-8").is_dir()


def test_trial_runs_save_nothing():
    fit(trainer={"fast_dev_run": True})
    model = Model()
    model.lr, model.configure_optimizers = 0.1, lambda: torch.optim.SGD(model.parameters(), model.lr)
    trainer = train.build({"options": {"dir": "run"}, "monitor": None})
    pl.tuner.Tuner(trainer).lr_find(model, datamodule=Data({}), num_training=3)
    assert not Path("run").exists()


def test_tensorboard_is_flushed_and_keeps_its_folder():
    def logged(folder):
        return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("loss_step")]

    spec = {"objects": lambda: {"logger": pl.loggers.TensorBoardLogger(".", name="tb", flush_secs=1000)}}
    stopped(send("USR2", 3), **spec)
    assert logged("tb/version_0") == [0, 1, 2]
    fit(**spec)
    assert os.listdir("tb") == ["version_0"]
    assert logged("tb/version_0") == list(range(8))


class OwnIO(pl.plugins.TorchCheckpointIO):
    pass


@pytest.mark.parametrize("io", [pl.plugins.AsyncCheckpointIO, OwnIO])
def test_other_checkpoint_io_is_used(io):
    spec = {"objects": lambda: {"plugins": [io()]}, "monitor": None}
    stopped(send("USR2", 3), **spec)
    fit(**spec)
    assert results(".") == calm(monitor=None)


def test_a_hydra_config_among_the_hyperparameters_resumes(monkeypatch):
    monkeypatch.setattr(Model, "hparams", {"cfg": OmegaConf.create({"width": 16})})
    spec = {"objects": lambda: {"logger": False}, "monitor": None}
    stopped(send("USR2", 3), **spec)
    assert fit(**spec).global_step == 8


def test_outside_managed_the_signals_are_lightnings_and_so_is_the_checkpoint(job):
    # Lightning saves, and trains on, since there is no scontrol to requeue the job.
    env = {**IN_SLURM, "SLURM_JOB_ID": 7, "PATH": job.sandbox.folder}

    def run(*events, code):
        spec = job.spec(*events, options={"mode": "lightning", "save_every_steps": 3})
        process = job.sandbox.python(TRAIN, spec, env=env, preload=PRELOAD)
        assert process.wait() == code, process.output
        return process.output

    run(send("USR2", 2), at(5, awaits_save(3), lambda _: os._exit(9)), code=9)
    assert job.checkpoints() == ["step-3"]
    assert "starts at step 2" in run(
        at(7, lambda me: me.guard.request_stop(requeue=False), attempt=1), code=143
    )
    assert "starts at step 7" in run(code=0)


def test_it_pickles_with_its_options_even_during_a_fit():
    def copy(me):
        Path("copy").write_bytes(pickle.dumps(me.trainer.callbacks[1]))

    fit(at(2, copy), options={"dir": "run", "keep": 5})
    callback = pickle.loads(Path("copy").read_bytes())
    assert callback._config.keep == 5
    with pytest.raises(PreemptError, match="has begun"):
        callback.guard  # noqa: B018


def test_misplaced_callbacks_are_refused(monkeypatch):
    with pytest.raises(PreemptError, match="Did you mean signal"):
        PreemptCallback(sginal="USR1")
    with pytest.raises(PreemptError, match="has 2 PreemptCallbacks"):
        fit(callbacks=lambda: [PreemptCallback()])
    monkeypatch.setattr(Model, "configure_callbacks", lambda _: PreemptCallback())
    with pytest.raises(PreemptError, match=r"Pass it in Trainer\(callbacks"):
        fit(stock=True)


def test_the_manual(monkeypatch):
    start, load = [block for block in python_blocks("docs/lightning.md") if "Fabric" not in block]
    monkeypatch.setenv("PREEMPT_DIR", "runs/gpt")
    loader = DataLoader(train.Noisy(8), batch_size=4)
    names = {"model": Model(), "MyModel": Model, "train_loader": loader, "val_loader": loader}
    for block in (start, load):
        exec(block, names)
    assert torch.equal(names["trained"].head.weight, names["model"].head.weight)
