"""The chaos job under Lightning, with schedulers, metrics, callbacks and a logger that all keep state."""

import logging
import os
import random
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, random_split

from benchmarks.chaos.plain_training import EPOCHS, Noisy, digest, seed
from preempt._base.waits import waits
from preempt.integrations.lightning import PreemptCallback


class Model(pl.LightningModule):
    def __init__(self, workers, reach):
        super().__init__()
        self.workers, self.reach = workers, reach
        layers = torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2), torch.nn.Tanh()
        self.net = torch.nn.Sequential(*layers, torch.nn.Linear(16, 1))
        self.error, self.best = torchmetrics.MeanSquaredError(), torchmetrics.MinMetric()
        self.trace = []

    def note(self, what, *values):
        rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        metrics = {name: value.item() for name, value in sorted(self.trainer.callback_metrics.items())}
        self.trace.append([what, self.current_epoch, self.global_step, rates, metrics, *values])

    def setup(self, stage):
        random.seed(1)  # A fork seeds it anew.
        size = 16 * self.trainer.world_size
        self.samples, self.held_out = random_split(Noisy(size + 8), [size, 8])

    def train_dataloader(self):
        return DataLoader(self.samples, batch_size=4, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=4, num_workers=self.workers)

    def configure_optimizers(self):
        schedulers, optimizer = torch.optim.lr_scheduler, torch.optim.Adam(self.parameters(), lr=0.01)
        never_better = schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.8, threshold=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 1, 0.7)},
            {"scheduler": never_better, "monitor": "loss_epoch"},
        ]

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.note("epoch starts", torch.rand(()).item())
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] *= 0.9

    def training_step(self, batch, batch_idx):
        x, indices = batch
        guess, target = self.net(x.float())[:, 0], indices / 50
        loss = (guess - target).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(x))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max, sync_dist=True)
        self.error(guess, target)
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.note("batch", batch_idx, indices.tolist(), self.trainer.is_last_batch)
        return loss

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0 and not self.trainer.sanity_checking:
            self.reach("validation")
        self.log("val", (self.net(batch[0].float())[:, 0] - batch[1] / 50).square().mean())

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.best.update(self.trainer.callback_metrics["val"])
            self.note("validation", self.best.compute().item(), torch.rand(()).item())

    def on_save_checkpoint(self, checkpoint):
        # Lightning's checkpoint holds only rank 0's state.
        checkpoint["traces"] = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(checkpoint["traces"], self.trace)
        self.reach("save")

    def on_load_checkpoint(self, checkpoint):
        self.trace = checkpoint["traces"][self.global_rank]

    def on_fit_end(self):
        trainer = self.trainer
        kept, early = trainer.checkpoint_callback, trainer.early_stopping_callback
        self.result = {
            "weights": digest(self),
            "steps": trainer.global_step,
            "epochs": trainer.current_epoch,
            "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
            "kept": {Path(path).name: score.item() for path, score in kept.best_k_models.items()},
            "early": [early.wait_count, early.stopped_epoch, early.best_score.item()],
            "next": torch.rand(()).item(),
            "trace": self.trace,
        }


def train(_rank, size, workers, options, reach):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    waits.cheap_s = 100  # Else a busy disk would decide which validations get a save first.
    seed(0)
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=nodes,
        devices=size // nodes,
        max_epochs=EPOCHS,
        callbacks=[
            PreemptCallback(**options),
            pl.callbacks.EarlyStopping("val", patience=100),
            pl.callbacks.ModelCheckpoint(monitor="val", save_top_k=2, save_last=True),
        ],
        logger=pl.loggers.CSVLogger(".", name="csv"),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model(workers, reach)
    reach("preparation")
    trainer.fit(model)
    return model.result
