"""A training whose state is in plain attributes: `trainers_job.py lightning|transformers STOP_AT`."""

import array
import os
import sys

import torch

framework, stop_at = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
rows = [{"x": torch.randn(4), "y": number % 3} for number in range(16)]


class WeightedLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(2, 3)

    def forward(self, features, labels):
        return torch.nn.functional.cross_entropy(self.head(features), labels)


def with_lightning():
    import lightning

    from preempt.integrations.lightning import PreemptCallback

    class Data(lightning.LightningDataModule):
        difficulty = 1.0

        def train_dataloader(self):
            return torch.utils.data.DataLoader(rows, 4, shuffle=True)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = torch.nn.Linear(4, 2), [WeightedLoss()]  # A list hides it from torch.
            self.beta, self.means = 1.0, []
            self.cells = array.array("i")  # No checkpoint can hold it.

        def on_train_epoch_start(self):
            self.outputs, self.beta = [], self.beta / 2

        def training_step(self, batch):
            if self.global_step + 1 == stop_at:
                callback.guard.request_stop()
            data.difficulty *= 1.1
            self.cells.append(1)
            loss = self.beta * self.losses[0](self.net(batch["x"] * data.difficulty), batch["y"])
            self.outputs.append(loss.detach())
            return loss

        def on_train_epoch_end(self):
            self.means.append(torch.stack(self.outputs).mean().item())

        def configure_optimizers(self):
            return torch.optim.Adam([*self.parameters(), *self.losses[0].parameters()], 0.1)

    class Average(lightning.Callback):
        total = 0

        def on_train_batch_end(self, trainer, module, *_):
            self.total = self.total + module.net.weight.detach()

    module, data, average, callback = (
        Module(),
        Data(),
        Average(),
        PreemptCallback(dir=os.environ["RUN"], ignore="cells"),
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[average, callback], **quiet).fit(
        module, data
    )
    return module.means, average.total.tolist(), module.losses[0].head.bias.tolist()


def with_transformers():
    import transformers

    from preempt.integrations.transformers import PreemptCallback

    class History(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.steps = []

        def on_step_end(self, args, state, control, **_):
            self.steps.append(state.global_step)

    class Trainer(transformers.Trainer):
        seen = 0

        def compute_loss(self, model, inputs, **_):
            if self.state.global_step + 1 == stop_at:
                callback.guard.request_stop()
            self.seen += len(inputs["y"])
            return criterion(model(inputs["x"]), inputs["y"]) / self.seen

    model, criterion, history = torch.nn.Linear(4, 2), WeightedLoss(), History()
    optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], 0.1)
    callback = PreemptCallback(dir=os.environ["RUN"])
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "remove_unused_columns": False}
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, use_cpu=True, **quiet)
    callbacks = [history, callback]
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None), callbacks=callbacks)
    trainer.train()
    return history.steps, trainer.seen, criterion.head.bias.tolist(), model.weight.tolist()


print("result", with_lightning() if framework == "lightning" else with_transformers())
