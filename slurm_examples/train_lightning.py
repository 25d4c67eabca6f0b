"""A Lightning job that survives preemption. The callback is the only line that it needs for that."""

import argparse
import hashlib
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from preempt.integrations.lightning import PreemptCallback


class Classifier(lightning.LightningModule):
    def __init__(self, pause):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)
        )

    def training_step(self, batch, batch_idx):
        time.sleep(self.hparams.pause)
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.net(batch[0]).argmax(dim=1) == batch[1]).float().mean(), sync_dist=True)

    def on_train_epoch_end(self):
        loss, accuracy = (self.trainer.callback_metrics[name] for name in ("loss", "accuracy"))
        self.print(f"epoch {self.current_epoch}: loss {loss:.6f}, accuracy {accuracy:.3f}", flush=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1, help="on each node")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds added to each step")
    args = parser.parse_args()

    lightning.seed_everything(0)
    points = torch.randn(2304, 8)
    train, held_out = random_split(TensorDataset(points, (points.norm(dim=1) > 2.7).long()), [2048, 256])
    model = Classifier(args.pause)
    trainer = lightning.Trainer(
        num_nodes=args.nodes,
        devices=args.devices,
        strategy="ddp",
        max_epochs=args.epochs,
        enable_progress_bar=False,
        callbacks=[PreemptCallback()],
    )
    trainer.fit(model, DataLoader(train, batch_size=64, shuffle=True), DataLoader(held_out, batch_size=64))
    if trainer.is_global_zero:
        weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
        print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
