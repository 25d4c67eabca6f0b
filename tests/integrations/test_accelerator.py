"""`resume(accelerator=...)` and `resume(model=engine)`, on two ranks."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import preempt
from tests.integrations.deepspeed_on_cpus import deepspeed_on_cpus
from tests.support.processes import HUGGING_FACE, calling

accelerate = pytest.importorskip("accelerate")


class Counter:
    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def make_parts():
    accelerate.utils.set_seed(0)
    layers = [torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return model, optimizer, scheduler, DataLoader(torch.randn(48, 4), batch_size=4, shuffle=True)


def report(folder, model, *more):
    weights = [getattr(each, "ds_tensor", each).tolist() for each in (*model.parameters(), *model.buffers())]
    Path(f"{folder}-{os.environ['RANK']}.json").write_text(
        json.dumps([weights, torch.rand(()).item(), *more])
    )


def with_accelerator(folder, stop_at, stage):
    if stage:
        deepspeed_on_cpus()
        accelerate.PartialState(cpu=True)  # With no GPU, nothing else makes it see the other rank.
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE=str(stage))
    project = accelerate.utils.ProjectConfiguration("project", automatic_checkpoint_naming=True)
    accelerator = accelerate.Accelerator(cpu=not stage, gradient_accumulation_steps=2, project_config=project)
    assert (accelerator.num_processes, accelerator.distributed_type == "DEEPSPEED") == (2, bool(stage))
    model, optimizer, scheduler, loader = accelerator.prepare(*make_parts())
    accelerator.register_for_checkpointing(counter := Counter())
    with preempt.Guard(dir=folder) as guard:
        guard.resume(accelerator=accelerator, scaler=None)
        optimizer.zero_grad()
        for _ in guard.epochs(2):
            batches = guard.batches(loader).enumerate()
            assert len(batches) == 6
            for _, x in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := model(x).square().mean())
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                counter.total += loss.item()
                if accelerator.sync_gradients or not stage:  # Without ZeRO, also amid an accumulation.
                    if guard.steps + 1 == stop_at:
                        guard.request_stop()
                    guard.step()
    report(folder, model, counter.total)


def with_engine(folder, stop_at, stage):
    deepspeed_on_cpus()
    import deepspeed

    model, optimizer, scheduler, loader = make_parts()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    with preempt.Guard(dir=folder) as guard:
        guard.resume(model=engine)
        for x in guard.batches(loader, until_step=8):
            engine.backward(engine(x * (1 + engine.global_rank)).square().mean())
            engine.step()
            if guard.steps + 1 == stop_at:
                guard.request_stop()
            guard.step()
    report(folder, engine)


def twice(train, stage, first):
    os.umask(0o002)  # Their files are pickles, and must resume where the group may write to new files.
    if first:
        train("whole", None, stage)
    train("run", 3 if first else None, stage)


@pytest.mark.parametrize(
    ("train", "stage", "native"),
    [
        (with_accelerator, 0, "accelerator/model.safetensors"),
        (with_accelerator, 2, "accelerator/pytorch_model"),
        pytest.param(with_accelerator, 3, "accelerator/pytorch_model", marks=pytest.mark.soak),
        (with_engine, 2, "deepspeed-model"),
        pytest.param(with_engine, 3, "deepspeed-model", marks=pytest.mark.soak),
    ],
)
def test_one_object_is_all_that_is_needed(sandbox, train, stage, native):
    if stage:
        pytest.importorskip("deepspeed")
    for first, code in ((True, 75), (False, 0)):
        ranks = sandbox.ranks(*calling(twice, train, stage, first), preload=HUGGING_FACE)
        assert ranks.wait(180) == [code, code], ranks.output
        assert "preempt: WARNING" not in ranks.output
    assert (sandbox.folder / "run/step-3" / native).exists()
    if stage:
        with pytest.raises(preempt.PreemptError, match="zero_to_fp32"):
            preempt.load(sandbox.folder / "run/step-3", "model")
    else:
        make_parts()[0].load_state_dict(preempt.load(sandbox.folder / "run/step-3", "model"))
    for rank in range(2):
        ours, theirs = ((sandbox.folder / f"{name}-{rank}.json").read_text() for name in ("run", "whole"))
        assert ours == theirs


def test_registered_objects_are_not_loaded_from_a_file_that_others_can_write_to(sandbox):
    def resume(folder, objects):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(*make_parts())
        accelerator.register_for_checkpointing(*objects)
        with preempt.Guard(dir=".", name=folder) as guard:
            restored = guard.resume(accelerator=accelerator)
        for path in guard.dir.glob("step-0/accelerator/*"):
            path.chmod(0o664)
        return restored

    def resume_each_twice():
        assert not resume("tensors", []) and resume("tensors", [])
        resume("objects", [Counter()])
        resume("objects", [Counter()])

    process = sandbox.call(resume_each_twice, preload=HUGGING_FACE)
    assert process.wait() == 1
    assert f"chmod -R go-w {sandbox.folder}/objects/step-0" in process.output


def test_an_accelerator_that_has_prepared_too_little_is_refused(sandbox):
    def resume(count):
        accelerator = accelerate.Accelerator(cpu=True)
        for part in make_parts()[:count]:
            accelerator.prepare(part)
        with preempt.Guard(dir="run") as guard:
            guard.resume(accelerator=accelerator)

    runs = [sandbox.call(resume, 0, preload=HUGGING_FACE)]
    assert runs[0].wait() == 1 and "comes after accelerator.prepare()" in runs[0].output
    assert sandbox.call(resume, 2, preload=HUGGING_FACE).wait() == 0
    fewer = sandbox.call(resume, 1, preload=HUGGING_FACE)
    assert fewer.wait() == 1 and "has 1 optimizers in the checkpoint and 0 now" in fewer.output


def test_a_periodic_save_is_written_in_the_background_and_the_users_hook_sees_its_own_file(sandbox):
    def train():
        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer, _, _ = accelerator.prepare(*make_parts())
        on_disk, weights = [], {}

        def write_and_read(models, states, folder):
            torch.save(7, Path(folder, "mine.pt"))
            assert torch.load(Path(folder, "mine.pt")) == 7

        accelerator.register_save_state_pre_hook(write_and_read)
        with preempt.Guard(dir="run", save_every_steps=2, track="named") as guard:
            guard.resume(accelerator=accelerator)
            guard.on_checkpoint(lambda folder: on_disk.append(sorted(os.listdir(folder / "accelerator"))))
            for step in (1, 2, 3):
                model(torch.randn(4, 4)).sum().backward()
                optimizer.step()
                weights[step] = model[0].weight.detach().clone()
                guard.step()
        assert on_disk[0] == ["mine.pt"] and "model.safetensors" in on_disk[-1]
        for step in (2, 3):
            assert torch.equal(preempt.load(f"run/step-{step}", "model")["0.weight"], weights[step])

    process = sandbox.call(train, preload=HUGGING_FACE)
    assert process.wait() == 0, process.output
