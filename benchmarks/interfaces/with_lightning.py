"""Lightning: with `save_checkpoint` and `ckpt_path`, and with the callback."""

import lightning

from benchmarks.interfaces.workload import is_last_step, make_loader, make_optimizer
from benchmarks.lightning_overhead import trainer as quiet_trainer
from preempt.integrations.lightning import PreemptCallback


class LanguageModel(lightning.LightningModule):
    def __init__(self, model, stop):
        super().__init__()
        self.model, self.stop = model, stop

    def training_step(self, batch, index):
        if is_last_step(self.global_step + 1):
            self.stop(self.trainer)
        return self.model(**batch).loss

    def configure_optimizers(self):
        return make_optimizer(self.model)


def _end_fit(trainer):
    trainer.should_stop = True


def _request_stop(trainer):
    (callback,) = [each for each in trainer.callbacks if isinstance(each, PreemptCallback)]
    callback.guard.request_stop(requeue=False)


def own(model, folder):
    trainer, file = quiet_trainer(devices=1, max_epochs=2), folder / "last.ckpt"
    trainer.fit(LanguageModel(model, _end_fit), make_loader(), ckpt_path=file if file.exists() else None)
    trainer.save_checkpoint(file)


def guarded(model, folder):
    trainer = quiet_trainer(devices=1, max_epochs=2, callbacks=[PreemptCallback(dir=folder)])
    trainer.fit(LanguageModel(model, _request_stop), make_loader())
