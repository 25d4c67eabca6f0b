"""The Hugging Face Trainer: with its own checkpoints and `resume_from_checkpoint`, and with the callback."""

from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.interfaces.workload import LEARNING_RATE, dataset, is_last_step
from preempt.integrations.transformers import PreemptCallback


class SaveAndEnd(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if is_last_step(state.global_step):
            control.should_save = control.should_training_stop = True


class RequestStop(TrainerCallback):
    def __init__(self, callback):
        self.callback = callback

    def on_step_begin(self, args, state, control, **_):
        if is_last_step(state.global_step + 1):
            self.callback.guard.request_stop(requeue=False)


def _make_trainer(model, output_dir, callbacks):
    silent = {"report_to": "none", "logging_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(
        str(output_dir),
        use_cpu=True,
        per_device_train_batch_size=1,
        learning_rate=LEARNING_RATE,
        save_strategy="no",
        **silent,
    )
    trainer = Trainer(model, arguments, train_dataset=dataset(), callbacks=callbacks)
    trainer.remove_callback(PrinterCallback)
    return trainer


def own(model, folder):
    is_resumed = folder.exists()
    _make_trainer(model, folder, [SaveAndEnd()]).train(resume_from_checkpoint=is_resumed)


def guarded(model, folder):
    callback = PreemptCallback(dir=folder)
    _make_trainer(model, folder.with_name("outputs"), [callback, RequestStop(callback)]).train()
