"""A tiny Hugging Face training. Its argument is a packed list of runs, each the options of `run`.

An event's place is a hook and a step, such as ("step", 2). `Story` has the hooks.
"""

import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

import preempt
from preempt.integrations.transformers import PreemptCallback
from tests.support.events import Rank
from tests.support.processes import unpack

RANK = int(os.environ.get("RANK", 0))
CLOCKS = ("runtime", "per_second", "preparation_time")
SMALL = {"vocab_size": 64, "hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 20, "max_position_embeddings": 8}
ADAPTERS = (
    "get_peft_model",
    "add_adapter",
    "inject",
    "two",
    "mixed",
    "prompt",
    "from_pretrained",
    "load_adapter",
)


class Samples(torch.utils.data.Dataset):
    def __init__(self, size, noisy=False):
        self.size, self.noisy = size, noisy

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        noise = (
            [random.randrange(64), np.random.randint(64), int(torch.randint(64, ()))] if self.noisy else []
        )
        return {"input_ids": torch.tensor([index, 1 + index * 7 % 63, *noise, 5]), "labels": index % 2}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size, noisy):
        self.samples = Samples(size, noisy)

    def __iter__(self):
        return (self.samples[index] for index in np.random.permutation(len(self.samples)).tolist())


def make_model(kind="bert"):
    if kind == "experts":  # Saved under other names than its parameters have.
        options = {"num_local_experts": 2, "num_key_value_heads": 2, "pad_token_id": 0}
        return transformers.MixtralForSequenceClassification(transformers.MixtralConfig(**SMALL, **options))
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL))
    if kind == "norm":
        model.dropout = torch.nn.BatchNorm1d(12)
    return with_adapter(model, kind) if kind in ADAPTERS else model


def with_adapter(model, how):
    """With LayerNorms that train beside the adapter, and a BatchNorm whose statistics move."""
    import peft

    model.dropout, lora = torch.nn.BatchNorm1d(12), peft.LoraConfig(r=2, target_modules=["query"])
    if how == "add_adapter":
        model.add_adapter(lora)
    elif how in ("from_pretrained", "load_adapter"):
        peft.get_peft_model(make_model(), lora).save_pretrained("adapter")
        if how == "load_adapter":
            model.load_adapter("adapter", is_trainable=True)
        else:
            model = peft.PeftModel.from_pretrained(model, "adapter", is_trainable=True)
    elif how == "inject":
        peft.inject_adapter_in_model(lora, model)
    elif how == "prompt":
        model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    else:
        model = peft.get_peft_model(model, lora, "named" if how == "two" else "default", mixed=how == "mixed")
    if how == "two":
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["key"], init_lora_weights=False))
        model.base_model.set_adapter(["named", "other"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= "LayerNorm" in name
    return model


class Story(TrainerCallback):
    """Notes what happens, and runs `events`. If `restless`, it asks for a stop whenever training begins."""

    def __init__(self, callback, events, notes, restless):
        self.callback, self.events, self.notes, self.restless = callback, events, notes, restless

    def tell(self, hook, state, control):
        self.notes.append([hook, state.global_step])
        if self.events:
            me = Rank({"events": self.events}, RANK, guard=self.callback.guard, control=control)
            me.reach((hook, state.global_step))

    def on_train_begin(self, args, state, control, **kwargs):
        if self.restless:
            self.callback.guard.request_stop()

    def on_step_end(self, args, state, control, **kwargs):
        self.tell("step", state, control)

    def on_evaluate(self, args, state, control, **kwargs):
        self.tell("evaluate", state, control)

    def on_save(self, args, state, control, **kwargs):
        self.tell("save", state, control)

    def on_epoch_end(self, args, state, control, **kwargs):
        self.tell("epoch", state, control)


def make_trainer(
    name, notes, *, args=(), options=(), events=(), restless=False, guarded=True, patience=0, **data
):
    transformers.set_seed(0)
    model, size, noisy = make_model(data.get("model", "bert")), data.get("size", 10), data.get("noisy", False)

    def note_batch(module, _args, inputs):
        if module.training:
            notes.append(["batch", inputs["input_ids"].tolist()])

    model.register_forward_pre_hook(note_batch, with_kwargs=True)
    callback = PreemptCallback({"dir": f"{name}/run", **dict(options)})
    callbacks = [Story(callback, events, notes, restless), *[callback] * guarded]
    callbacks += [EarlyStoppingCallback(patience, 10.0)] if patience else []
    usual = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    usual |= {"learning_rate": 0.01, "logging_steps": 2, "save_strategy": "no", "warmup_steps": 2}
    usual |= {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False}
    return Trainer(
        model,
        TrainingArguments(f"{name}/output", **usual | dict(args)),
        train_dataset=(Stream if data.get("stream") else Samples)(size, noisy),
        eval_dataset=Samples(6, noisy),
        callbacks=callbacks,
    )


def digest(model):
    state = [getattr(each, "ds_tensor", each).detach() for each in model.state_dict(keep_vars=True).values()]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in state)).hexdigest()


def run(name, *, start_from=None, times=1, before=lambda: None, **how):
    """Train, and leave the results in a file. A `restless` run stops at every safe point, and goes on."""
    before()
    notes, stops, report = [], [], Path(f"{name}-{RANK}.json")
    handlers = [signal.getsignal(signum) for signum in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)]
    result = {"notes": notes, "stops": stops}
    try:
        while "weights" not in result:
            trainer = make_trainer(name, notes, **how)
            try:
                losses = [trainer.train(start_from).training_loss for _ in range(times)]
            except preempt.Preempted as stop:
                stops.append(stop.step)
                if not how.get("restless") or len(stops) > 40:
                    raise
                continue
            state = trainer.state
            result |= {
                "weights": digest(trainer.model),
                "losses": losses,
                "log": [
                    {k: v for k, v in row.items() if not k.endswith(CLOCKS)} for row in state.log_history
                ],
                "best": state.best_model_checkpoint and Path(state.best_model_checkpoint).name,
                "draw": torch.rand(()).item(),
            }
    finally:
        now = [signal.getsignal(signum) for signum in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)]
        report.write_text(json.dumps(result | {"handlers": now == handlers}))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for options in unpack(sys.argv[1]):
        run(**options)
    if dist.is_initialized():
        dist.destroy_process_group()
