"""Lightning, launched through Hydra and submitit. One setting rules all three.

python slurm_examples/train_hydra.py -m hydra/launcher=submitit_slurm preempt.signal=USR1
python slurm_examples/train_hydra.py -m hydra/launcher=submitit_slurm preempt.mode=hands_off

Add hydra.launcher.nodes=2 to train on two nodes.
"""

import os
import time

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from preempt.integrations.lightning import PreemptCallback


class Regressor(lightning.LightningModule):
    def __init__(self, lr, pause):
        super().__init__()
        self.lr, self.pause = lr, pause
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def on_train_start(self):
        self.print(f"training from step {self.global_step}", flush=True)

    def training_step(self, batch, _index):
        x, y = batch
        time.sleep(self.pause)
        return nn.functional.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


@hydra.main(config_path="../conf", config_name="train_hydra", version_base="1.3")
def main(cfg):
    lightning.seed_everything(0)
    x = torch.linspace(-3, 3, 512)[:, None]
    loader = DataLoader(TensorDataset(x, x.sin()), batch_size=32, shuffle=True)
    trainer = lightning.Trainer(
        callbacks=[PreemptCallback(cfg.preempt)],
        max_epochs=cfg.epochs,
        num_nodes=int(os.environ.get("SLURM_JOB_NUM_NODES", 1)),
        # Where Lightning does the requeueing, it resumes from any job's HPC checkpoint in this folder.
        default_root_dir=HydraConfig.get().runtime.output_dir,
        enable_progress_bar=False,
    )
    trainer.fit(Regressor(cfg.lr, cfg.pause), loader)
    if trainer.is_global_zero:
        print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
