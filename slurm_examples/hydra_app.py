"""A plain Hydra app whose log and checkpoints stay in one folder. hydra_app.sbatch submits it."""

import logging
import time

import hydra
import torch
from torch import nn

import preempt

log = logging.getLogger(__name__)


@hydra.main(config_path="../conf", config_name="hydra_app", version_base="1.3")
def main(cfg):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=cfg.lr)
    with preempt.Guard(cfg.preempt) as guard:
        guard.resume(model=model, optimizer=optimizer)
        log.info("training from step %d", guard.steps)
        while guard.steps < cfg.steps:
            x = torch.rand(32, 1) * 6 - 3
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sin()).backward()
            optimizer.step()
            time.sleep(cfg.pause)
            guard.step()
    log.info("finished at step %d", guard.steps)


if __name__ == "__main__":
    main()
