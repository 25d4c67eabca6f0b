"""The Hugging Face callback, on the real `Trainer`."""

import contextlib
import importlib.util
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import preempt
from preempt._run import record
from tests.support import internals, renamed
from tests.support.docs import python_blocks
from tests.support.events import at, awaits, hold, raises, signals, touches
from tests.support.jobs import recorded, send
from tests.support.processes import HUGGING_FACE, free_port, pack, wait_for, warm_tasks
from tests.tools.conftest import Commands

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")

JOB = Path(__file__).with_name("transformers_job.py")
PRELOAD = HUGGING_FACE
BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
BEST = {"load_best_model_at_end": True, "save_total_limit": 1}
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


class Jobs:
    def __init__(self, sandbox):
        self.sandbox, self.folder = sandbox, sandbox.folder

    def run(self, *runs, codes=(0,), env=None):
        """One job with a rank for each exit code, which makes the `runs` in turn. Returns its output."""
        if len(codes) == 1:
            process = self.sandbox.python(JOB, pack(runs), preload=PRELOAD, env=env)
            assert process.wait(300) == codes[0], process.output
            return process.output
        ranks = self.sandbox.ranks(JOB, pack(runs), size=len(codes), preload=PRELOAD, env=env)
        assert ranks.wait(300) == list(codes), ranks.output
        return ranks.output

    def call(self, function):
        process = self.sandbox.call(function, preload=PRELOAD)
        assert process.wait(300) == 0, process.output
        return process.output

    def result(self, name, rank=0):
        return json.loads((self.folder / f"{name}-{rank}.json").read_text())

    def assert_same(self, name, other, size=1, but=()):
        for rank in range(size):
            ours, theirs = self.result(name, rank), self.result(other, rank)
            assert "weights" in theirs
            for key in theirs.keys() - {"stops", "handlers", *but}:
                assert ours[key] == theirs[key], key

    def resumed_at(self, name):
        return recorded(self.folder / name, "resume", "step")[-1]

    def saves(self, name):
        events = record.read(self.folder / name / "run")
        return [(event["kind"], event["step"]) for event in events if event["event"] == "save"]


@pytest.fixture
def jobs(sandbox):
    return Jobs(sandbox)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


# An epoch has five batches, so three steps, of which the last has one batch. An evaluation has a safe
# point on either side.
@pytest.mark.parametrize(
    ("how", "stops"),
    [
        ({"args": BY_STEPS | BEST | {"eval_on_start": True}}, [1, 2, 2, 3, 3, 4, 4, 5, 6]),
        (
            {
                "args": BY_EPOCH
                | WORKERS
                | {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"},
                "noisy": True,
            },
            [1, 2, 3, 3, 3, 4, 5, 6],
        ),
        ({"args": BY_STEPS | BEST | {"eval_steps": 1, "save_steps": 1}, "patience": 2}, [1, 1, 2, 2, 3]),
        ({"args": {"max_steps": 5}, "stream": True, "noisy": True, "model": "experts"}, [1, 2, 3, 3, 4]),
        (
            {
                "args": WORKERS | {"train_sampling_strategy": "group_by_length", "max_steps": 4},
                "events": [
                    at(("step", 1), lambda me: setattr(me.control, "should_epoch_stop", True), attempt=None)
                ],
            },
            [1, 1, 2, 3],
        ),
    ],
    ids=["steps", "epochs and workers", "early stop", "stream", "an epoch cut short"],
)
def test_a_stop_at_every_safe_point_changes_nothing(jobs, how, stops):
    jobs.run({"name": "calm", **how}, {"name": "stopped", "restless": True, **how})
    assert jobs.result("stopped")["stops"] == stops
    jobs.assert_same("stopped", "calm")
    assert listing(jobs.folder / "stopped/output") == listing(jobs.folder / "calm/output")


def test_the_callback_leaves_training_as_it_is(jobs):
    how = {"args": BY_STEPS | BEST, "options": {"save_every_steps": 1}}
    jobs.run({"name": "stock", "guarded": False, **how}, {"name": "ours", **how})
    jobs.assert_same("ours", "stock")
    assert listing(jobs.folder / "ours/output") == [jobs.result("stock")["best"]]
    assert jobs.saves("ours") == [*(("periodic", step) for step in range(1, 7)), ("final", 6)]


def test_three_ranks_agree_on_a_warning_and_resume_exactly(jobs):
    args = BY_STEPS | {"ddp_find_unused_parameters": False}
    how = {"args": args, "size": 30, "model": "norm", "noisy": True}
    warning = [send("USR2", ("step", 2), rank=2), at(("step", 2), hold)]
    jobs.run({"name": "calm", **how}, {"name": "run", "events": warning, **how}, codes=[75] * 3)
    first = [jobs.result("run", rank) for rank in range(3)]
    assert [each["stops"] for each in first] == [[2]] * 3
    assert ["evaluate", 2] not in first[0]["notes"]
    jobs.run({"name": "run", **how}, codes=[0] * 3)
    assert jobs.resumed_at("run") == 2
    jobs.assert_same("run", "calm", 3)


def test_two_ranks_resume_a_dispatched_stream_and_one_rank_goes_on_from_two(jobs):
    how = {"args": {"max_steps": 4}, "stream": True, "noisy": True, "size": 18}
    shrinking = {"name": "shrunk", "args": {"max_steps": 7}, "size": 16}
    stop = [send("TERM", ("step", 5), rank=0), at(("step", 5), hold)]
    runs = {"name": "calm", **how}, {"name": "stopped", "restless": True, **how}
    jobs.run(*runs, shrinking | {"events": stop}, codes=[143] * 2)
    assert jobs.result("stopped")["stops"] == [1, 2, 3, 3]
    jobs.assert_same("stopped", "calm", 2)
    assert "an epoch had 2 steps and now has 4" in jobs.run(shrinking)
    assert jobs.result("shrunk")["log"][-1]["step"] == 7


def test_an_exception_ends_all_ranks_with_its_name(jobs):
    output = jobs.run(
        {"name": "run", "events": [at(("step", 2), raises(ValueError("bad")), rank=1)]}, codes=[1, 1]
    )
    assert "failed: ValueError: bad" in output and "[seen by rank 0]" in output
    assert jobs.result("run", 0)["handlers"]
    (end,) = [event for event in record.read(jobs.folder / "run/run") if event["event"] == "end"]
    assert (end["code"], end["comes_back"], jobs.saves("run")) == (1, False, [])


def test_a_kill_costs_the_steps_since_a_periodic_save_and_the_board_keeps_its_folder(jobs):
    how = {"args": {"report_to": "tensorboard", "save_only_model": True}, "options": {"save_every_steps": 2}}
    kill = [at(("step", 5), lambda me: internals.wait_for_saves(me.guard), signals("KILL"))]
    jobs.run({"name": "calm", **how}, {"name": "run", "events": kill, **how}, codes=[-9])
    (board,) = (jobs.folder / "run/output/runs").iterdir()
    jobs.run({"name": "run", **how}, env={"TZ": "UTC-7"})  # Folders are dated.
    assert jobs.resumed_at("run") == 4
    jobs.assert_same("run", "calm", but=["notes"])
    assert len(listing(board)) == 2 and listing(board.parent) == [board.name]


def test_a_periodic_save_holds_its_own_steps_weights_while_training_goes_on(jobs):
    every_step = {"options": {"save_every_steps": 1, "keep_every_steps": 2}}
    jobs.run(
        {"name": "behind", **every_step}, {"name": "run", "events": [send("USR2", ("step", 2))]}, codes=[75]
    )
    ours, theirs = (
        load_file(jobs.folder / name / "run/step-2/model.safetensors") for name in ("behind", "run")
    )
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in theirs)
    assert ("periodic", 2) in jobs.saves("behind")


def test_with_no_setting_a_save_comes_due_and_is_written_behind_training(jobs):
    def hold_the_commit():
        internals.before_each_commit(lambda: wait_for(Path("trained-on").exists, "a later step"))

    events = [
        at(("step", 1), awaits(internals.notice_is_pending)),
        at(("step", 4), touches("trained-on")),
    ]
    run = {"name": "run", "events": events, "before": hold_the_commit}
    jobs.run({"name": "calm"}, run, env=internals.waits_env(save_gap_s=0.2))
    assert jobs.saves("run")[0] in (("periodic", 1), ("periodic", 2))
    jobs.assert_same("run", "calm")


def test_a_stream_with_a_state_is_not_read_again(jobs):
    pytest.importorskip("datasets")

    def resume_late():
        import datasets
        import transformers

        from preempt.integrations.transformers import PreemptCallback

        read, steps = [], []
        rows = datasets.Dataset.from_dict({"x": [[float(i)] for i in range(200)]})

        class Model(torch.nn.Linear):
            def forward(self, x):
                steps.append((int(x), len(read)))
                if int(x) == 59:
                    callback.guard.request_stop()
                return {"loss": super().forward(x).square().mean()}

        args = {"max_steps": 62, "per_device_train_batch_size": 1, "use_cpu": True, "save_strategy": "no"}
        for _ in range(2):
            read.clear()
            stream = rows.to_iterable_dataset(num_shards=50).map(lambda row: read.append(1) or row)
            callback = PreemptCallback({"dir": "run"})
            options = transformers.TrainingArguments("out", **args)
            with contextlib.suppress(preempt.Preempted):
                transformers.Trainer(Model(1, 1), options, train_dataset=stream, callbacks=[callback]).train()
        assert [row for row, _ in steps] == list(range(62))
        assert steps[59][1] >= 60 and steps[60][1] <= 10, steps[59:]

    jobs.call(resume_late)
    assert recorded(jobs.folder, "resume", "step") == [0, 60]


@pytest.mark.soak
def test_the_checkpoint_is_the_trainers_own_and_outranks_the_one_to_start_from(jobs):
    stop = [at(("step", 1), lambda me: me.guard.request_stop())]
    jobs.run({"name": "first", "events": stop}, codes=[75])
    start = {"start_from": "first/run/step-1"}
    jobs.run({"name": "stock", "guarded": False, **start}, {"name": "ours", "restless": True, **start})
    assert jobs.result("ours")["stops"] == [2, 3, 3, 4, 5]
    jobs.assert_same("ours", "stock")
    output = jobs.run({"name": "first", "start_from": "first/output/checkpoint-4"})
    assert "checkpoint-4 is passed over for this run's own step 1" in output


@pytest.mark.soak
def test_a_stop_in_the_second_training_and_a_finished_job_started_again(jobs):
    def attempt(restarts, *runs, code=0):
        env = internals.restart_env(jobs.folder / "job", restarts)
        return jobs.run(*runs, codes=[code], env=env)

    args = BY_STEPS | BEST | {"max_steps": 2, "eval_steps": 1, "save_steps": 1}
    how = {"args": args, "times": 2}
    stop = [
        at(("save", 1), lambda me: me.guard.request_stop(), when=lambda me: me.guard.dir.name == "train-2")
    ]
    attempt(0, {"name": "calm", **how}, {"name": "run", "events": stop, **how}, code=75)
    assert jobs.saves("run")[-1] == ("final", 2) and (jobs.folder / "run/run/train-2/step-1").is_dir()
    assert attempt(1, {"name": "run", **how}).count("nothing is left to do") == 1
    jobs.assert_same("run", "calm")  # A callback holds the notes, so they come back too.
    assert attempt(2, {"name": "run", **how}).count("nothing is left to do") == 2
    jobs.assert_same("run", "calm")


def test_a_new_job_with_more_steps_goes_on_in_the_middle_of_the_epoch(jobs):
    def flat(name, steps):
        return {"name": name, "args": {"max_steps": steps, "lr_scheduler_type": "constant"}}

    jobs.run(flat("whole", 5), flat("grown", 2))
    jobs.run(flat("grown", 5))
    assert jobs.resumed_at("grown") == 2
    jobs.assert_same("grown", "whole", but=["notes", "log"])


def test_every_way_to_attach_an_adapter_resumes_with_what_trains_beside_it(jobs):
    ways = (
        "get_peft_model",
        "from_pretrained",
        "add_adapter",
        "load_adapter",
        "inject",
        "two",
        "mixed",
        "prompt",
    )
    runs = []
    for way in ways:
        how = {"model": way, "args": {"max_steps": 3, "label_names": ["labels"]}}
        runs += [{"name": f"calm-{way}", **how}, {"name": way, "restless": True, **how}]
    output = jobs.run(*runs)
    assert "missing keys" not in output and "no checkpoint holds" not in output
    for way in ways:
        assert jobs.result(way)["stops"] == [1, 2]
        jobs.assert_same(way, f"calm-{way}")
    saved = torch.load(jobs.folder / "get_peft_model/run/step-3/pytorch_model.bin")
    assert not [key for key in saved if "word_embeddings" in key]
    assert preempt.load(jobs.folder / "get_peft_model/run/step-3", "model").keys() == saved.keys()


def test_an_adapters_checkpoint_opens_as_one_and_is_refused_if_it_lacks_trained_weights(jobs):
    def story():
        import peft

        from tests.integrations.transformers_job import make_model, make_trainer
        from tests.support import internals

        def train(folder, steps):
            trainer = make_trainer(folder, [], model="get_peft_model", args={"max_steps": steps})
            trainer.train()
            return trainer.model

        def adapter(model):
            return {key: value.tolist() for key, value in peft.get_peft_model_state_dict(model).items()}

        assert adapter(train("new", 2)) == adapter(
            peft.PeftModel.from_pretrained(make_model(), "new/run/step-2")
        )
        sys.modules["preempt.integrations._transformers.peft_weights"].save = lambda *_: None
        train("old", 2)
        internals.pretend_new_process()
        with pytest.raises(preempt.PreemptError, match=r"has the adapter alone, and lacks .*LayerNorm"):
            train("old", 4)

    jobs.call(story)


def test_a_weight_that_trains_outside_the_model_comes_back(jobs):
    def story():
        from tests.integrations.transformers_job import make_trainer

        def train(name, **how):
            trainer, scale = make_trainer(name, [], **how), torch.nn.Parameter(torch.ones(()))
            trainer.optimizer = torch.optim.AdamW([*trainer.model.parameters(), scale])
            trainer.model.classifier.register_forward_hook(lambda _module, _inputs, logits: logits * scale)
            trainer.train()
            return scale.item()

        with pytest.raises(preempt.Preempted):
            train("loose", events=[at(("step", 3), lambda me: me.guard.request_stop())])
        assert train("loose") == train("calm") != 1

    jobs.call(story)


def test_what_cannot_work_is_refused_before_training(jobs):
    def try_each():
        from tests.integrations.transformers_job import PreemptCallback, Trainer, make_trainer

        def refused(change, **how):
            notes = []
            trainer = make_trainer("run", notes, **how)
            try:
                change(trainer)
                trainer.train()
            except preempt.PreemptError as error:
                print("refused", len(notes), error)

        refused(lambda trainer: trainer.add_callback(PreemptCallback()))
        refused(lambda _: None, args={"enable_jit_checkpoint": True})
        refused(lambda trainer: Trainer.train.__wrapped__(trainer))
        del Trainer._save_optimizer_and_scheduler
        refused(lambda trainer: setattr(trainer, "is_fsdp_enabled", True))

    output = jobs.call(try_each)
    for text in (
        "this Trainer has 2",
        "enable_jit",
        "this training did not",
        "transformers ",
    ):
        assert f"refused 0 {text}" in output
    assert "lacks Trainer._save_optimizer_and_scheduler, so a sharded optimizer cannot be saved" in output


@pytest.mark.soak
def test_the_drill_finds_it_exact_and_keeps_out_of_the_output_folder(jobs):
    cli = Commands(jobs.sandbox)
    runs = [{"name": "run", "args": BY_STEPS | BEST | {"num_train_epochs": 4}}]
    command = cli.warm(JOB, pack(runs), preload=PRELOAD)
    report = cli.json("drill", "--steps", 8, "--stops", 1, "--", *command)
    assert report["verdict"] == "exact"
    assert {"model", "optimizer", "lr_scheduler", "sample order"} <= set(report["compared"])
    assert not (jobs.folder / "run/output").exists()


def test_the_manual(jobs):
    def follow_it():
        from tests.integrations.transformers_job import Samples, TrainingArguments, digest, make_model

        os.environ["PREEMPT_DIR"] = "runs/bert"
        args = TrainingArguments("output", use_cpu=True, max_steps=20, save_strategy="no")
        names = {"model": make_model(), "train_dataset": Samples(8), "args": args}
        exec("\n".join(python_blocks("docs/transformers.md")), names)
        assert digest(names["trained"]) == digest(names["model"])

    jobs.call(follow_it)


def test_slurm_preempts_the_job_and_it_ends_with_the_same_bits(slurm, jobs):
    runs = [{"name": "run", "args": BY_STEPS, "options": {"dir": None}, "events": [at(("step", 4), hold)]}]
    job = slurm.sbatch(
        "#SBATCH --signal=USR2@120\n#SBATCH --requeue\n#SBATCH --open-mode=append\n"
        f"srun {shlex.join([sys.executable, str(JOB), pack(runs)])}\n",
        env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **warm_tasks(PRELOAD)},
    )
    job.wait_for_output("holding", timeout=200)
    job.preempt()
    assert (job.wait(300), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
    finishes = [(False, False)] * (1 + len(slurm.extra_starts()))
    assert recorded(slurm.folder, "end", "preempted", "comes_back") == [(True, True), *finishes]
    assert recorded(slurm.folder, "resume", "step") == [0, 4, *recorded(slurm.folder, "end", "step")[2:]]
    jobs.run({"name": "calm", "args": BY_STEPS})
    jobs.assert_same("run", "calm", but=["notes"])


@pytest.mark.soak
def test_a_job_survives_a_transformers_with_other_private_names(jobs):
    from preempt.integrations._transformers import private

    names = {each.partition("(")[0] for each in private._METHODS.values()} | set(private._SUMS.values())
    renamed.install("transformers", names | {"_internal_call"}, jobs.folder, only="trainer*.py")
    newer = shutil.copy(JOB, jobs.folder)
    jobs.run({"name": "calm"}, {"name": "run", "events": [send("USR2", ("step", 1))]}, codes=[75])
    stopped = {"name": "run", "events": [send("USR2", ("step", 4), attempt=1)]}
    process = jobs.sandbox.python(newer, pack([{"name": "restless", "restless": True}, stopped]))
    assert process.wait(300) == 75, process.output
    assert process.output.count("public hooks only") == 1
    jobs.run({"name": "run"})
    assert recorded(jobs.folder / "run", "resume", "step") == [0, 1, 4]
    assert jobs.result("restless")["stops"] == [1, 2, 3, 4, 5]

    def batches(name):
        return [note for note in jobs.result(name)["notes"] if note[0] == "batch"]

    # The Trainer's own rules find the place in the data, and the optimizer's files are ours.
    assert batches("restless") == batches("calm")
    assert batches("run") == batches("calm")
    optimizers = [jobs.folder / name / "run/step-6/optimizer.pt" for name in ("restless", "run")]
    assert [torch.load(path)["state"][0]["step"] for path in optimizers] == [6, 6]
