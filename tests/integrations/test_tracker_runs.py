"""One W&B run, offline, and one MLflow run, in a local store, over a stop and a kill."""

import json
import os
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch

import preempt
from preempt.integrations import _wandb_history
from tests.support import internals
from tests.support.jobs import recorded
from tests.support.processes import wait_for

PRELOADS = {
    "guard": ("wandb", "mlflow"),
    "lightning": ("wandb", "mlflow", "preempt.integrations.lightning"),
    "transformers": ("wandb", "mlflow", "transformers.trainer", "deepspeed"),
}
OPTIONS = {"dir": "run", "save_every_steps": 4}


def in_step(guard, step):
    """The first attempt stops after step 2, and the second dies in step 7, with all its children."""
    if (guard.restarts, step) == (0, 2):
        guard.request_stop()
    if (guard.restarts, step) == (1, 7):
        internals.wait_for_saves(guard)
        for process in (*psutil.Process().children(recursive=True), psutil.Process()):
            process.kill()


def with_guard():
    import mlflow

    with preempt.Guard(**OPTIONS) as guard:
        guard.resume(state={})
        with preempt.integrations.wandb.init(guard) as run, preempt.integrations.mlflow.start_run(guard):
            mlflow.log_param("began", time.time())
            while (step := guard.steps + 1) <= 10:
                in_step(guard, step)
                run.log({"loss": 1 / step, "at": step})
                mlflow.log_metric("loss", 1 / step, step)
                guard.step()


def with_lightning(logs_before_fit=True):
    import lightning
    from lightning.pytorch.demos import BoringModel
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

    callback = preempt.integrations.lightning.PreemptCallback(OPTIONS)

    class Model(BoringModel):
        def training_step(self, batch, index):
            in_step(callback.guard, step := self.global_step + 1)
            self.log_dict({"loss": 1 / step, "at": float(step)})
            return super().training_step(batch, index)

    loggers = [WandbLogger(), MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])]
    trainer = lightning.Trainer(
        max_steps=10, logger=loggers, log_every_n_steps=1, callbacks=[callback], enable_checkpointing=False
    )
    for logger in loggers * logs_before_fit:  # As templates do.
        logger.log_hyperparams({"width": 2})
    trainer.fit(Model())


def with_transformers():
    import transformers

    callback = preempt.integrations.transformers.PreemptCallback(OPTIONS)

    class Model(torch.nn.Linear):
        def forward(self, x):
            in_step(callback.guard, trainer.state.global_step + 1)
            return {"loss": super().forward(x).square().mean()}

    args = {"max_steps": 10, "logging_steps": 1, "use_cpu": True, "save_strategy": "no"}
    args = transformers.TrainingArguments(
        "out", report_to=["wandb", "mlflow"], run_name=str(time.time()), **args
    )
    trainer = transformers.Trainer(
        Model(1, 1), args, train_dataset=[{"x": torch.ones(1)}] * 8, callbacks=[callback]
    )
    trainer.train()


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    return [[Record.FromString(data) for data in _wandb_history._records(file)] for file in files]


def note_mlflow():
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    steps = sorted(each.step for each in client.get_metric_history(run.info.run_id, "loss"))
    Path("mlflow.json").write_text(json.dumps([run.info.status, steps]))


@pytest.mark.parametrize("kind", PRELOADS)
def test_one_run_has_each_step_once(sandbox, kind):
    for name in PRELOADS[kind]:
        pytest.importorskip(name)
    env = {"MLFLOW_TRACKING_URI": f"file:{sandbox.folder}/store", "MLFLOW_ALLOW_FILE_STORE": "true"}
    env |= {
        "WANDB_DIR": sandbox.folder,
        "WANDB_CACHE_DIR": sandbox.folder,
        "WANDB_CONFIG_DIR": sandbox.folder,
    }

    def run(function, code):
        process = sandbox.call(function, env=env, preload=PRELOADS[kind])
        assert process.wait(120) == code, process.output

    def in_mlflow():
        run(note_mlflow, 0)
        return json.loads((sandbox.folder / "mlflow.json").read_text())

    train, first = globals()[f"with_{kind}"], int(kind != "lightning")
    run(train, 75)
    assert in_mlflow() == ["SCHEDULED", [first, first + 1]]
    kinds = [record.WhichOneof("record_type") for record in wandb_records(sandbox.folder)[0]]
    assert kinds.index("preempting") < kinds.index("exit")
    run(train, -9)
    run(train, 0)
    assert recorded(sandbox.folder, "resume", "step") == [0, 2, 4]
    assert in_mlflow() == ["FINISHED", list(range(first, first + 10))]
    attempts = wandb_records(sandbox.folder)
    assert [record.exit.exit_code for each in attempts for record in each if record.HasField("exit")] == [
        75,
        0,
    ]
    history = [record.history for each in attempts for record in each if record.HasField("history")]
    rows = [{item.key or "/".join(item.nested_key): item.value_json for item in row.item} for row in history]
    key = "train/global_step" if kind == "transformers" else "at"
    assert [float(row[key]) for row in rows if {"loss", "train/loss"} & row.keys()] == list(range(1, 11))
    assert [row.step.num for row in history] == list(range(len(history)))


TRAININGS = {
    "guard": with_guard,
    "lightning": lambda: with_lightning(logs_before_fit=False),
    "transformers": with_transformers,
}


@pytest.mark.parametrize("kind", PRELOADS)
def test_a_server_that_never_answers_costs_no_checkpoint(sandbox, kind):
    for name in PRELOADS[kind]:
        pytest.importorskip(name)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            **internals.waits_env(tracker_s=0.3),
        }
        process = sandbox.call(TRAININGS[kind], env={**env, "WANDB_MODE": "disabled"}, preload=PRELOADS[kind])
        assert process.wait(60) == 75 and "MLflow cannot be reached" in process.output
    assert recorded(sandbox.folder, "save", "step") == [2]


@pytest.mark.parametrize("kind", PRELOADS)
def test_a_store_that_stalls_midway_costs_no_checkpoint(sandbox, kind):
    for name in PRELOADS[kind]:
        pytest.importorskip(name)

    def train():
        from mlflow.store.tracking.file_store import FileStore

        def stall(*_, **__):
            Path("stalled").touch()
            wait_for(lambda: False, "nothing", 600)

        FileStore.log_metric = FileStore.log_batch = stall
        TRAININGS[kind]()

    env = {"MLFLOW_TRACKING_URI": f"file:{sandbox.folder}/store", "MLFLOW_ALLOW_FILE_STORE": "true"}
    env |= {"WANDB_MODE": "disabled", **internals.waits_env(tracker_s=0.3)}
    process = sandbox.call(train, env=env, preload=PRELOADS[kind])
    assert process.wait(60) == 75 and (sandbox.folder / "stalled").exists(), process.output
    assert recorded(sandbox.folder, "save", "step") == [2]
