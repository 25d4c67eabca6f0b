"""TRL's trainers with LoRA, stopped at every step, and its command under `--auto`."""

import importlib.util
import json
import os
from pathlib import Path

import pytest

import preempt
from tests.support.jobs import recorded
from tests.support.processes import wait_for

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs trl")

PRELOAD = (
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "transformers.models.llama.modeling_llama",
    "deepspeed",
)
WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
TEXTS = [" ".join(WORDS[2 + (row * step) % 14] for step in (1, 3, 5)) for row in range(8)]


def save_model():
    import tokenizers
    import transformers

    transformers.set_seed(0)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    ).save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, pad_token_id=0, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))


def train(kind, folder, restless):
    import datasets
    import peft
    import transformers
    import trl

    from preempt.integrations.transformers import PreemptCallback
    from tests.integrations.transformers_job import digest

    class Stop(transformers.TrainerCallback):
        def on_train_begin(self, *_args, **_kwargs):
            if restless:
                callback.guard.request_stop()

    transformers.set_seed(0)
    callback, lora = (
        PreemptCallback(dir=folder),
        peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
    )
    args = {"max_steps": 6, "per_device_train_batch_size": 4, "learning_rate": 0.05, "logging_steps": 3}
    args |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    pairs = {"prompt": TEXTS, "chosen": [" a b"] * 8, "rejected": [" c"] * 8}
    rewards = {"reward_funcs": lambda completions, **_: [float(len(set(each))) for each in completions]}
    name, rows, more_args, more = {
        "SFT": ("SFT", {"text": TEXTS}, {}, {}),
        "DPO": ("DPO", pairs, {}, {}),
        "DPO, moving reference": (
            "DPO",
            pairs,
            {"sync_ref_model": True, "ref_model_sync_steps": 2},
            {"peft_config": None},
        ),
        "GRPO": (
            "GRPO",
            {"prompt": TEXTS},
            {
                "num_generations": 2,
                "steps_per_generation": 2,
                "num_iterations": 2,
                "max_completion_length": 4,
            },
            rewards,
        ),
    }[kind]
    trainer = getattr(trl, f"{name}Trainer")(
        "model",
        args=getattr(trl, f"{name}Config")(f"{folder}-output", **args, **more_args),
        train_dataset=datasets.Dataset.from_dict(rows),
        callbacks=[Stop(), callback],
        **{"peft_config": lora, **more},
    )
    before = digest(trainer.model)
    trainer.train()
    assert digest(trainer.model) != before
    rows = trainer.state.log_history[:-1]
    return digest(trainer.model), [{key: row[key] for key in row if "time" not in key} for row in rows]


def compare(kind):
    save_model()
    whole, stops = train(kind, "whole", False), []
    while len(stops) < 10:
        try:
            resumed = train(kind, "run", True)
            assert (resumed, set(stops)) == (whole, {1, 2, 3, 4, 5}), (resumed, whole, stops)
            return
        except preempt.Preempted as stop:
            stops.append(stop.step)
    raise AssertionError(stops)


@pytest.mark.parametrize(
    "kind", ["SFT", "DPO", pytest.param("DPO, moving reference", marks=pytest.mark.soak), "GRPO"]
)
def test_every_stop_is_exact(sandbox, kind):
    process = sandbox.call(compare, kind, preload=PRELOAD)
    assert process.wait(300) == 0, process.output


@pytest.mark.soak
def test_trls_own_command_needs_no_edit(sandbox):
    assert sandbox.call(save_model, preload=PRELOAD).wait() == 0
    options = "--model_name_or_path model --dataset_name data --max_steps 300 --use_cpu --bf16 false"

    def start(folder):
        command = ("trl", "sft", *options.split(), "--report_to=none", "--output_dir", f"{folder}-output")
        return sandbox.start(
            "preempt", "run", "--auto", "--dir", folder, "--", *command, env={"HF_HOME": "hf"}
        )

    stopped = start("run")
    wait_for(lambda: recorded(sandbox.folder / "run", "resume"), lambda: stopped.output, 200)
    os.kill(stopped.pid, 12)
    assert (stopped.wait(), start("run").wait(300), start("whole").wait(300)) == (75, 0, 0), stopped.output
    assert 0 < recorded(sandbox.folder / "run", "resume", "step")[1] < 300
    ours, theirs = (sandbox.folder / f"{name}-output/model.safetensors" for name in ("run", "whole"))
    assert ours.read_bytes() == theirs.read_bytes()
