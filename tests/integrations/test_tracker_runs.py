"""One run in W&B and one in MLflow, whatever happens to the job or to the trackers' servers.

MLflow's server is the real one, behind a proxy. W&B's is a stand-in, and its offline runs get there by
`wandb sync`. All of them listen on loopback.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import preempt
from tests.support import internals, mlflow_server
from tests.support.docs import python_blocks
from tests.support.jobs import recorded
from tests.support.mlflow_server import MlflowProxy, set_network
from tests.support.processes import Sandbox, calling, free_port, wait_for
from tests.support.wandb_server import WandbServer

PRELOADS = {
    "guard": ("wandb", "mlflow"),
    "lightning": ("wandb", "mlflow", "preempt.integrations.lightning"),
    "transformers": ("wandb", "mlflow", "transformers.trainer", "deepspeed"),
}
OPTIONS = {"dir": "run", "save_every_steps": 4}
TEN = list(range(1, 11))
IMPATIENT = internals.waits_env(tracker_s=0.3)


@pytest.fixture(scope="module")
def mlflow_port(tmp_path_factory):
    for name in ("mlflow", "flask", "flask_cors"):
        pytest.importorskip(name)
    box, port = Sandbox(tmp_path_factory.mktemp("mlflow")), free_port()
    server = box.call(mlflow_server.serve, port, preload=PRELOADS["guard"])

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_up, lambda: f"MLflow's server:\n{server.output}")
        yield port
    finally:
        server.signal(signal.SIGKILL)
        box.close()


class Trackers:
    """Runs the attempts of one job, and holds the servers that they log to."""

    def __init__(self, sandbox, mlflow_port):
        self.sandbox = sandbox
        self.mlflow, self.wandb = MlflowProxy(mlflow_port, sandbox.folder), WandbServer()
        self.env = {f"WANDB_{each}DIR": sandbox.folder for each in ("", "CACHE_", "CONFIG_", "DATA_")}
        self.env |= {"WANDB_BASE_URL": self.wandb.url, "WANDB_API_KEY": "x" * 40, "WANDB_MODE": "online"}
        self.env |= {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_DISABLE_GIT": "true"}
        self.env |= {"MLFLOW_TRACKING_URI": self.mlflow.url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0}

    def attempt(self, function, *args, code, kind="guard", **env):
        for name in PRELOADS[kind]:
            pytest.importorskip(name)
        process = self.sandbox.call(function, *args, env=self.env | env, preload=PRELOADS[kind])
        assert process.wait(120) == code, process.output
        return process.output

    def sync_offline_runs(self):
        def sync():
            from wandb.cli.cli import cli

            cli(["sync", "--yes"])

        self.attempt(sync, code=0)


@pytest.fixture
def trackers(sandbox, mlflow_port):
    both = Trackers(sandbox, mlflow_port)
    with contextlib.closing(both.mlflow), contextlib.closing(both.wandb):
        yield both


# What happens to a job. A plan maps (attempt, step) to the events in that step.


def stop(guard):
    guard.request_stop()


def kill(guard):
    internals.wait_for_saves(guard)
    for process in (*psutil.Process().children(recursive=True), psutil.Process()):
        process.kill()


def crash(_guard):
    raise RuntimeError("a bug in the script")


def network(state):
    return lambda _guard: set_network(state)


def await_a_failed_request(_guard):
    wait_for(Path("failed").exists)
    Path("failed").unlink()


def await_wandbs_file(_guard):
    """Until wandb's service has written some rows of this attempt to its file."""
    import wandb

    wait_for(lambda: b"loss" in Path(wandb.run.settings.sync_file).read_bytes())


def end_wandbs_service(_guard):
    (service,) = (each for each in psutil.Process().children() if each.name() == "wandb-core")
    service.terminate()
    wait_for(lambda: service.status() == psutil.STATUS_ZOMBIE)


def sigterm(_guard):
    os.kill(os.getpid(), signal.SIGTERM)


def follow_plan(plan, guard, step):
    for event in plan.get((guard.restarts, step), ()):
        event(guard)


STOP_AND_KILL = {(0, 2): [stop], (1, 7): [kill]}


# The jobs.


def with_guard(plan):
    import mlflow

    with preempt.Guard(**OPTIONS) as guard:
        guard.resume(state={})
        with preempt.integrations.wandb.init(guard) as run, preempt.integrations.mlflow.start_run(guard):
            mlflow.log_param("began", time.time())
            while (step := guard.steps + 1) <= 10:
                follow_plan(plan, guard, step)
                run.log({"loss": 1 / step, "at": step})
                mlflow.log_metric("loss", 1 / step, step)
                guard.step()


def with_lightning(plan, logs_before_fit=False):
    import lightning
    from lightning.pytorch.demos import BoringModel
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

    callback = preempt.integrations.lightning.PreemptCallback(OPTIONS)

    class Model(BoringModel):
        def training_step(self, batch, index):
            follow_plan(plan, callback.guard, step := self.global_step + 1)
            self.log_dict({"loss": 1 / step, "at": float(step)})
            return super().training_step(batch, index)

    loggers = [WandbLogger(), MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])]
    trainer = lightning.Trainer(
        max_steps=10, logger=loggers, log_every_n_steps=1, callbacks=[callback], enable_checkpointing=False
    )
    for logger in loggers if logs_before_fit else ():  # As templates do.
        logger.log_hyperparams({"width": 2})
    trainer.fit(Model())


def with_transformers(plan):
    import transformers

    callback = preempt.integrations.transformers.PreemptCallback(OPTIONS)

    class Model(torch.nn.Linear):
        def forward(self, x):
            follow_plan(plan, callback.guard, trainer.state.global_step + 1)
            return {"loss": super().forward(x).square().mean()}

    os.environ["MLFLOW_EXPERIMENT_NAME"] = "fine-tuning"
    args = {"max_steps": 10, "logging_steps": 1, "use_cpu": True, "save_strategy": "no"}
    args = transformers.TrainingArguments(
        "out", report_to=["wandb", "mlflow"], run_name=os.environ.get("NAME", str(os.getpid())), **args
    )
    trainer = transformers.Trainer(
        Model(1, 1), args, train_dataset=[{"x": torch.ones(1)}] * 8, callbacks=[callback]
    )
    trainer.train()


JOBS = {"guard": with_guard, "lightning": with_lightning, "transformers": with_transformers}


def mlflow_steps(kind):
    """Lightning counts from 0."""
    return [step - 1 for step in TEN] if kind == "lightning" else TEN


def wandb_steps(trackers, kind="guard"):
    key = "train/global_step" if kind == "transformers" else "at"
    return [row[key] for row in trackers.wandb.run().rows if {"loss", "train/loss"} & row.keys()]


# Both trackers.


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.soak_cases("transformers")
def test_one_run_has_each_step_once_after_a_stop_and_a_kill(trackers, kind):
    job = [JOBS[kind], STOP_AND_KILL, True] if kind == "lightning" else [JOBS[kind], STOP_AND_KILL]
    trackers.attempt(*job, kind=kind, code=75)
    assert trackers.mlflow.status() == "SCHEDULED"
    assert trackers.mlflow.steps("loss") == mlflow_steps(kind)[:2]
    assert trackers.wandb.run().endings == ["preempting", 75]
    trackers.attempt(*job, kind=kind, code=-9)
    trackers.attempt(*job, kind=kind, code=0)
    assert recorded(trackers.sandbox.folder, "resume", "step") == [0, 2, 4]
    assert trackers.mlflow.status() == "FINISHED"
    assert trackers.mlflow.steps("loss") == mlflow_steps(kind)
    assert trackers.wandb.run().endings[-1] == 0
    assert wandb_steps(trackers, kind) == TEN
    assert trackers.wandb.run().values("_step") == list(range(len(trackers.wandb.run().rows)))
    assert (trackers.sandbox.folder / "run/preempt-mlflow-rows.jsonl").stat().st_mode & 0o077 == 0


def run_the_manuals_block(number):
    exec(python_blocks("docs/trackers.md")[number], {})


def test_the_manuals_examples_log_each_step(trackers):
    trackers.attempt(run_the_manuals_block, 0, code=0)
    assert trackers.wandb.run().values("_step") == TEN
    trackers.attempt(run_the_manuals_block, 1, code=0)
    assert (trackers.mlflow.steps("loss"), trackers.mlflow.status()) == (TEN, "FINISHED")


def with_no_blocks(plan):
    import mlflow
    import wandb

    with preempt.Guard(**OPTIONS) as guard:
        guard.resume(state={})
        preempt.integrations.wandb.init(guard)
        preempt.integrations.mlflow.start_run(guard)
        while (step := guard.steps + 1) <= 10:
            follow_plan(plan, guard, step)
            wandb.log({"loss": 1 / step, "at": step})
            mlflow.log_metrics({"loss": 1 / step}, step, synchronous=False)
            guard.step()
    wandb.log({"score": 1})
    mlflow.log_metric("score", 1)


def test_runs_that_the_script_never_ends_get_the_right_status(trackers):
    plan = {(0, 2): [stop], (1, 7): [crash]}
    trackers.attempt(with_no_blocks, plan, code=75)
    assert (trackers.mlflow.status(), trackers.wandb.run().endings[-1]) == ("SCHEDULED", 75)
    trackers.attempt(with_no_blocks, plan, code=1)
    assert (trackers.mlflow.status(), trackers.wandb.run().endings[-1]) == ("FAILED", 1)
    trackers.attempt(with_no_blocks, plan, code=0)
    assert (trackers.mlflow.status(), trackers.wandb.run().endings[-1]) == ("FINISHED", 0)
    assert trackers.mlflow.steps("loss") == wandb_steps(trackers) == TEN
    assert trackers.mlflow.points("score") == [(0, 1)] and trackers.wandb.run().values("score") == [1]


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.soak_cases("lightning", "transformers")
def test_a_crash_is_a_failure(trackers, kind):
    trackers.attempt(JOBS[kind], {(0, 3): [crash]}, kind=kind, code=1)
    assert (trackers.mlflow.status(), trackers.wandb.run().endings) == ("FAILED", [1])
    assert trackers.mlflow.steps("loss") == mlflow_steps(kind)[:2]


def log_at_many_places(plan):
    """Three epochs of three steps, with two batches in each step. Each value counts its calls."""
    import mlflow

    def log(key, value, step=None):
        run.log({key: value})
        mlflow.log_metric(key, value, step)

    with preempt.Guard(**OPTIONS) as guard:
        guard.resume(state={})
        with preempt.integrations.wandb.init(guard) as run, preempt.integrations.mlflow.start_run(guard):
            log("size", 7)
            for epoch in guard.epochs(3):
                log("epoch", epoch, step=epoch)
                for index in guard.batches(range(6)):
                    log("constant", 1)
                    log("in epoch", 6 * epoch + index, step=index)
                    if index % 2 == 1:
                        follow_plan(plan, guard, guard.steps + 1)
                        guard.step()
                    log("below the step", 6 * epoch + index)
                log("score", epoch, step=guard.steps)


def test_calls_with_no_step_or_at_many_places_in_a_step_are_each_logged_once(trackers):
    plan = {(0, 2): [stop], (1, 7): [kill], (2, 6): [stop]}
    for code in (75, -9, 75, 0):
        trackers.attempt(log_at_many_places, plan, code=code)
    expected = {"size": [7], "epoch": [0, 1, 2], "score": [0, 1, 2], "constant": [1] * 18}
    expected |= {"in epoch": list(range(18)), "below the step": list(range(18))}
    assert {key: trackers.wandb.run().values(key) for key in expected} == expected
    assert {key: sorted(value for _, value in trackers.mlflow.points(key)) for key in expected} == expected


def test_all_patches_end_with_the_guard(trackers):
    def job():
        import mlflow
        import wandb

        def members():
            owners = (mlflow.MlflowClient, wandb.Run, wandb.sdk.Config, wandb.sdk.wandb_summary.Summary)
            return [dict(vars(each)) for each in owners], wandb.init, mlflow.flush_async_logging

        before = members()
        with_guard({(0, 1): [lambda _guard: print("patched:", members() != before)]})
        print("restored:", members() == before)

    output = trackers.attempt(job, code=0)
    assert "patched: True" in output and "restored: True" in output


def test_only_rank_0_logs(trackers):
    def job():
        torch.distributed.init_process_group("gloo")
        with_guard({(0, 2): [log_a_table]})

    def log_a_table(_guard):
        import mlflow

        mlflow.log_table({"text": ["a"]}, "samples.json")

    ranks = trackers.sandbox.ranks(*calling(job), env=trackers.env, preload=PRELOADS["guard"])
    assert ranks.wait() == [0, 0], ranks.output
    assert trackers.mlflow.steps("loss") == wandb_steps(trackers) == TEN


# MLflow's server is slow or down.

NO_WANDB = {"WANDB_MODE": "disabled"}


@pytest.mark.parametrize("trouble", ["down", "loses answers"])
def test_an_outage_that_passes_loses_nothing(trackers, trouble):
    plan = {(0, 3): [network(trouble)], (0, 8): [await_a_failed_request, network("up")]}
    trackers.attempt(with_guard, plan, code=0, **NO_WANDB)
    assert (trackers.mlflow.status(), trackers.mlflow.steps("loss")) == ("FINISHED", TEN)


def test_a_slow_server_gets_all_points_before_a_stop(trackers):
    plan = {(0, 2): [network("slow")], (0, 9): [stop, network("up")]}
    trackers.attempt(with_guard, plan, code=75, **NO_WANDB)
    assert (trackers.mlflow.status(), trackers.mlflow.steps("loss")) == ("SCHEDULED", TEN[:9])


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.soak_cases("guard", "transformers")
def test_a_silent_server_costs_no_save_and_gets_its_points_later(trackers, kind):
    plan = {(0, 2): [network("silent")], (0, 3): [stop], (1, 4): [network("down")], (1, 7): [kill]}
    plan |= {(2, 5): [network("up")]}
    trackers.attempt(JOBS[kind], plan, kind=kind, code=75, **NO_WANDB, **IMPATIENT)
    assert recorded(trackers.sandbox.folder, "save", "step") == [3]
    trackers.attempt(JOBS[kind], plan, kind=kind, code=-9, **NO_WANDB, **IMPATIENT)
    trackers.attempt(JOBS[kind], plan, kind=kind, code=0, **NO_WANDB)
    assert (trackers.mlflow.status(), trackers.mlflow.steps("loss")) == ("FINISHED", mlflow_steps(kind))


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.soak_cases("lightning", "transformers")
def test_the_run_is_made_when_a_server_that_was_down_at_the_start_is_back(trackers, kind):
    (trackers.sandbox.folder / "network").write_text("down")
    plan = {(0, 2): [stop], (1, 6): [network("up")]}
    output = trackers.attempt(JOBS[kind], plan, kind=kind, code=75, **NO_WANDB, **IMPATIENT)
    assert "MLflow cannot be reached" in output and trackers.mlflow.run_ids == []
    trackers.attempt(JOBS[kind], plan, kind=kind, code=0, **NO_WANDB)
    assert (trackers.mlflow.status(), trackers.mlflow.steps("loss")) == ("FINISHED", mlflow_steps(kind))
    assert (trackers.mlflow.run()["info"]["experiment_id"] == "0") == (kind == "guard")


@pytest.mark.soak
@pytest.mark.parametrize("kind", JOBS)
def test_a_finished_training_that_is_started_again_sends_the_rest(trackers, kind):
    plan = {(0, 9): [network("down")]}
    output = trackers.attempt(JOBS[kind], plan, kind=kind, code=0, NAME="same", **NO_WANDB, **IMPATIENT)
    assert "MLflow does not have all that was logged" in output
    (trackers.sandbox.folder / "network").write_text("up")
    trackers.attempt(JOBS[kind], plan, kind=kind, code=0, NAME="same", **NO_WANDB)
    assert (trackers.mlflow.status(), trackers.mlflow.steps("loss")) == ("FINISHED", mlflow_steps(kind))


def test_asynchronous_calls_do_not_wait_and_an_invalid_one_costs_no_other(trackers):
    def job():
        import mlflow

        from preempt.integrations._mlflow_sender import MlflowSender

        with preempt.Guard(**OPTIONS) as guard:
            guard.resume(state={})
            with preempt.integrations.mlflow.start_run(guard) as run:
                set_network("silent")
                MlflowSender.wait_briefly = lambda _self: sys.exit("an asynchronous call has waited")
                for step in TEN:
                    key = "not a valid name!" if step == 5 else "loss"
                    pending = mlflow.log_metric(key, torch.tensor(1 / step), step, synchronous=False)
                set_network("up")
                pending.wait()
                print("has", len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")))

    output = trackers.attempt(job, code=0)
    assert "has 9" in output and "MLflow has refused" in output


def test_a_row_that_mlflow_always_fails_on_holds_up_no_other(trackers):
    """The server keeps each metric in a file, so `loss` cannot also be a folder."""

    def log_below_the_loss(_guard):
        import mlflow

        mlflow.log_metric("loss/validation", 1.0)

    def job():
        with_guard({(0, 4): [log_below_the_loss]})

    assert "MLflow has refused" in trackers.attempt(job, code=0, **NO_WANDB)
    assert (trackers.mlflow.status(), trackers.mlflow.steps("loss")) == ("FINISHED", TEN)


def test_threads_and_child_processes_log_to_wandb_beside_the_loop(trackers):
    def job():
        def log(key):
            for value in range(50):
                run.log({key: value})
            assert run.step >= 50  # The answer comes once wandb's service has all rows.

        with preempt.Guard(dir="run") as guard:
            guard.resume(state={})
            with preempt.integrations.wandb.init(guard) as run:
                run.log({"first": 1})
                child = multiprocessing.get_context("fork").Process(target=log, args=("child",))
                for helper in (child, threading.Thread(target=log, args=("thread",))):
                    helper.start()
                    log("loop")
                    helper.join(60)

    trackers.attempt(job, code=0)
    run, fifty = trackers.wandb.run(), list(range(50))
    assert [run.values(key) for key in ("child", "thread", "loop")] == [fifty, fifty, 2 * fifty]


# W&B is offline or down, or its service dies.

OFFLINE = {"WANDB_MODE": "offline"}


def await_the_next_second():
    """wandb names the folder of an attempt by the second of its start, and syncs them in that order."""
    time.sleep(1 - time.time() % 1)


@pytest.mark.parametrize("has_written", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_offline_attempts_sync_to_one_run(trackers, has_written):
    plan = {(0, 2): [stop], (1, 7): [await_wandbs_file, kill] if has_written else [kill]}
    plan |= {(2, 8): [end_wandbs_service, sigterm]}
    for code in (75, -9, 143, 0):
        trackers.attempt(with_guard, plan, code=code, **OFFLINE)
        await_the_next_second()
    trackers.sync_offline_runs()
    assert wandb_steps(trackers) == TEN and trackers.wandb.run().endings[-1] == 0


@pytest.mark.soak
def test_the_open_row_outlasts_wandbs_service(trackers):
    """With `step=`, wandb keeps a row open until a later step comes."""

    def job():
        with preempt.Guard(dir="run") as guard:
            guard.resume(state={})
            with preempt.integrations.wandb.init(guard) as run:
                while (step := guard.steps + 1) <= 10:
                    run.log({"loss": 1.0, "at": step}, step=step)
                    follow_plan({(0, 3): [end_wandbs_service, sigterm]}, guard, step)
                    if step % 3 == 0:
                        run.log({"score": step}, step=step)
                    guard.step()

    trackers.attempt(job, code=143, **OFFLINE)
    await_the_next_second()
    trackers.attempt(job, code=0, **OFFLINE)
    trackers.sync_offline_runs()
    assert wandb_steps(trackers) == trackers.wandb.run().values("_step") == TEN
    assert trackers.wandb.run().values("score") == [3, 6, 9]


def test_a_stop_between_two_calls_for_one_wandb_step_loses_neither(trackers):
    def job():
        with preempt.Guard(dir="run") as guard:
            guard.resume(state={})
            with preempt.integrations.wandb.init(guard) as run:
                for epoch in guard.epochs(2):
                    for _ in guard.batches(range(2)):
                        run.log({"loss": 1.0, "at": guard.steps + 1}, step=guard.steps + 1)
                        follow_plan({(0, 2): [stop]}, guard, guard.steps + 1)
                        guard.step()
                    run.log({"score": epoch}, step=guard.steps)

    trackers.attempt(job, code=75)
    trackers.attempt(job, code=0)
    assert wandb_steps(trackers) == [1, 2, 3, 4] and trackers.wandb.run().values("score") == [0, 1]


def test_a_wandb_server_that_is_down_holds_up_no_stop_and_gets_its_rows_later(trackers):
    trackers.wandb.takes_rows = False
    trackers.attempt(with_guard, {(0, 3): [stop]}, code=75, **IMPATIENT)
    trackers.sandbox.close()  # wandb's service ends a moment after the job.
    trackers.wandb.takes_rows = True
    trackers.attempt(with_guard, {}, code=0)
    assert wandb_steps(trackers) == TEN


def test_the_rows_of_release_0_2_are_not_logged_again(trackers):
    """That release wrote no notes between the rows."""
    plan = {(0, 7): [kill]}
    trackers.attempt(with_guard, plan, code=-9)
    folder = trackers.sandbox.folder / "run"
    rows = [{"steps": step - 1, "step": step - 1, "chose": False, "keys": ["at", "loss"]} for step in TEN[:6]]
    lines = [json.dumps(row | {"numbers": {"loss": 1.0, "at": row["step"] + 1}}) + "\n" for row in rows]
    (folder / "preempt-wandb-rows.jsonl").write_text("".join(lines))
    trackers.attempt(with_guard, plan, code=0)
    assert wandb_steps(trackers) == TEN


def with_plain_wandb(starts_before_the_guard, events):
    import wandb

    model = torch.nn.Linear(1, 1)
    run = wandb.init() if starts_before_the_guard else None
    try:
        with preempt.Guard(dir="run") as guard:
            guard.resume(model=model)
            run = run or wandb.init(id=guard.run_id, resume="allow")
            run.watch(model, log="all", log_freq=1)
            while guard.steps < 1000:
                follow_plan({(0, 3): events}, guard, guard.steps + 1)
                model(torch.ones(1)).backward()
                wandb.log({"loss": 1.0, "weights": wandb.Histogram([1, 2])}, step=run.step)
                run.summary["best"] = min(run.summary.get("best", 1.0), len(dict(run.summary)))
                run.config.update({"step": guard.steps}, allow_val_change=True)
                run.tags = ["running"]
                artifact = wandb.Artifact("weights", "model")
                artifact.add_file(__file__)
                wandb.log_artifact(artifact)
                guard.step()
    finally:
        wandb.finish()


@pytest.mark.parametrize("starts_before_the_guard", [False, True])
def test_after_a_notice_the_death_of_wandbs_service_does_not_matter(trackers, starts_before_the_guard):
    events = [end_wandbs_service, sigterm]
    output = trackers.attempt(with_plain_wandb, starts_before_the_guard, events, code=143, **OFFLINE)
    assert recorded(trackers.sandbox.folder, "save", "step") == [3] and "Traceback" not in output, output


def test_with_no_notice_the_death_of_wandbs_service_is_an_error(trackers):
    trackers.attempt(with_plain_wandb, False, [end_wandbs_service], code=1, **OFFLINE)
    assert recorded(trackers.sandbox.folder, "save", "step") == []
