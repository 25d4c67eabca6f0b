"""A Hydra app that fits for two epochs of four steps and then tests. Its checkpoints hold its config."""

import contextlib
import os
import signal
import sys
import threading

import hydra
import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping

import preempt
from preempt.integrations.lightning import PreemptCallback
from tests.support.events import say

ATTEMPT = int(os.environ.get("SLURM_RESTART_COUNT", 0))
RANKS = int(os.environ.get("SLURM_NTASKS", 1))


def hold():
    heard = threading.Event()
    with contextlib.ExitStack() as undo:
        for name in ("TERM", "USR2"):
            undo.enter_context(preempt.signals.subscribe(name, lambda _: heard.set()))
        say("holding")
        assert heard.wait(200)


class Model(lightning.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(1, 1)
        self.register_buffer("steps", torch.zeros(()))

    def reach(self, stage):
        cfg = self.hparams.cfg
        if self.global_rank == 0:
            say(f"attempt {ATTEMPT} {stage} {self.steps:.0f}")
        if (ATTEMPT, self.global_rank, f"{stage} {self.steps:.0f}") == (0, cfg.hold_rank, cfg.hold):
            hold()

    def setup(self, stage):
        self.reach(f"setup-{stage.value}")

    def training_step(self, batch, index):
        self.reach("train")
        self.steps += 1
        return self.net(batch).sum()

    def validation_step(self, batch, index):
        self.reach("validate")

    def on_validation_epoch_end(self):
        self.log("loss", -self.steps)

    def test_step(self, batch, index):
        self.reach("test")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def own_handler(_signum, _frame):
    say("own handler acts")
    sys.exit(75 if preempt.requeue() else 143)


@hydra.main(config_path=".", config_name="preempted", version_base="1.3")
def main(cfg):
    def loader(batches):
        return torch.utils.data.DataLoader(torch.ones(batches * RANKS, 1), num_workers=cfg.workers)

    if cfg.own:
        signal.signal(signal.Signals[f"SIG{cfg.own}"], own_handler)
    trainer = lightning.Trainer(
        callbacks=[EarlyStopping("loss"), *([PreemptCallback(cfg.preempt)] if cfg.callback else [])],
        devices=RANKS,
        max_epochs=2,
        num_sanity_val_steps=0,
        default_root_dir=cfg.root,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model(cfg)
    trainer.fit(model, loader(4), loader(2), ckpt_path=cfg.ckpt_path)
    trainer.test(model, loader(2), verbose=False)
    return trainer.global_step


if __name__ == "__main__":
    main()
