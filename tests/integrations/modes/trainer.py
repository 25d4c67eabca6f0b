import torch


def fit(package, during, callbacks=(), root=".", **options):
    """Six steps with `lightning` or `pytorch_lightning`. Each calls `during(trainer)`."""

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            during(self.trainer)
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options.update(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = package.Trainer(callbacks=list(callbacks), default_root_dir=root, max_epochs=1, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(6, 1)))
