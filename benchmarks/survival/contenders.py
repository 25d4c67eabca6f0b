"""The same training, written for each contender. The environment says which, and with how many workers.

In its first attempt under Slurm it takes a second a step, so that an event finds it running. With a
plan from `goodput` it has that plan's pace and faults instead.
"""

import datetime
import hashlib
import json
import os
import signal
import time
from pathlib import Path

import submitit

WHO = os.environ["CONTENDER"]
WORKERS = int(os.environ.get("WORKERS", 0))
HOME = Path(os.environ["SURVIVAL_HOME"])
PLAN = json.loads(os.environ.get("GOODPUT", "{}"))
EPOCHS, SAVE_EVERY = PLAN.get("epochs", 4), PLAN.get("save_every", 4)
TIMEOUT = datetime.timedelta(seconds=PLAN.get("timeout_s", 1800))
FIRST_ATTEMPT = not PLAN and "SLURM_PROCID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ

if FIRST_ATTEMPT and os.environ.get("SLOW_IMPORT"):
    (HOME / f"ready-{os.environ['SLURM_PROCID']}").write_text(str(os.getpid()))
    for _ in range(1200):
        time.sleep(0 if (HOME / "go").exists() else 0.1)


def rank():
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


def make_parts():
    import torch

    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(256, 4), torch.arange(256))
    layers = torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1)
    return data, torch.nn.Sequential(*layers)


def loss_of(net, batch, step):
    x, indices = batch
    with (HOME / f"steps-{rank()}").open("a") as log:
        print(os.environ.get("SLURM_RESTART_COUNT", 0), step, *indices.tolist(), file=log)
    if FIRST_ATTEMPT and step >= 10:
        (HOME / f"ready-{rank()}").write_text(str(os.getpid()))
        time.sleep(1)
    if PLAN:
        follow_the_plan(step)
    return (net(x)[:, 0] - indices / 256).square().mean()


def follow_the_plan(step):
    """Each fault comes once. The benchmark itself sees to those that come from Slurm."""
    time.sleep(PLAN["step_s"])
    if (fault := PLAN["faults"].get(str(step))) and not (mark := HOME / f"fault-{step}-{rank()}").exists():
        mark.touch()
        if (fault, rank()) == ("kill", 1):
            os.kill(os.getpid(), signal.SIGKILL)
        if (fault, rank()) == ("hang", 1):
            time.sleep(3600)


def report(net):
    if rank() == 0:
        weights = b"".join(parameter.detach().numpy().tobytes() for parameter in net.parameters())
        (HOME / "weights").write_text(hashlib.sha256(weights).hexdigest())


def with_lightning(preempt_config=None):
    import lightning
    import torch
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from torchdata.stateful_dataloader import StatefulDataLoader

    data, net = make_parts()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, _index):
            return loss_of(self.net, batch, self.global_step)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    options, last, loader_class = {"enable_checkpointing": False}, None, torch.utils.data.DataLoader
    if WHO == "lightning-tuned":
        keep = lightning.pytorch.callbacks.ModelCheckpoint(
            HOME, "last", every_n_train_steps=SAVE_EVERY, save_on_exception=True, enable_version_counter=False
        )
        options, loader_class = {"callbacks": [keep]}, StatefulDataLoader
        last = next(HOME.glob("last.ckpt"), None)
        if "SUBMITIT_EXECUTOR" in os.environ:
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)
            options["plugins"] = [SLURMEnvironment(requeue_signal=signal.SIGUSR2)]
    elif WHO == "preempt":
        from preempt.integrations.lightning import PreemptCallback

        options["callbacks"] = [PreemptCallback(preempt_config)]
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=lightning.pytorch.strategies.DDPStrategy(timeout=TIMEOUT),
        num_nodes=nodes,
        devices=2 // nodes,
        max_epochs=EPOCHS,
        default_root_dir=HOME,
        **quiet,
        **options,
    )
    trainer.fit(Module(), loader_class(data, batch_size=4, shuffle=True, num_workers=WORKERS), ckpt_path=last)
    report(net)


def make_ddp():
    import torch

    torch.distributed.init_process_group("gloo", rank=rank(), world_size=2, timeout=TIMEOUT)
    data, net = make_parts()
    sampler = torch.utils.data.DistributedSampler(data)
    loader = torch.utils.data.DataLoader(data, batch_size=4, sampler=sampler, num_workers=WORKERS)
    return torch.nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters(), lr=0.01), loader


def train_step(model, optimizer, batch, step):
    optimizer.zero_grad()
    loss_of(model, batch, step).backward()
    optimizer.step()


def with_guard():
    import preempt

    model, optimizer, loader = make_ddp()
    with preempt.Guard() as guard:
        guard.resume(model=model, optimizer=optimizer)
        for _ in guard.epochs(EPOCHS):
            for batch in guard.batches(loader):
                train_step(model, optimizer, batch, guard.steps)
                guard.step()
    report(model)


class WithSubmitit(submitit.helpers.Checkpointable):
    """Saves when submitit calls `checkpoint()`. Tuned, it saves between steps instead, with its RNG state."""

    def __call__(self):
        import torch

        self.model, self.optimizer, loader = make_ddp()
        self.step, rng = 0, None
        if (HOME / "last.ckpt").exists():
            state = torch.load(HOME / "last.ckpt")
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.step, rng = state["step"], state["rng"]
        loader.generator = torch.Generator()  # Keeps new iterators from drawing on the global generator.
        if rng is not None:
            torch.set_rng_state(rng)
        for epoch in range(self.step // len(loader), EPOCHS):
            loader.sampler.set_epoch(epoch)
            for step, batch in enumerate(loader, epoch * len(loader)):
                if step >= self.step:
                    train_step(self.model, self.optimizer, batch, step)
                    self.step += 1
                    if WHO == "submitit-tuned" and self.step % SAVE_EVERY == 0 and rank() == 0:
                        self.save(torch.get_rng_state())
        report(self.model)

    def save(self, rng):
        import torch

        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save({**state, "step": self.step, "rng": rng}, HOME / f"new-{os.getpid()}")
        (HOME / f"new-{os.getpid()}").rename(HOME / "last.ckpt")

    def checkpoint(self):
        if WHO == "submitit":
            self.save(None)
        return submitit.helpers.DelayedSubmission(WithSubmitit())
