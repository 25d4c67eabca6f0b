"""The training that every interface runs: distilgpt2, with random weights and random tokens."""

import dataclasses

import peft
import torch
import transformers

STEPS = 6
"""Each attempt takes this many steps, and then saves and stops."""
LEARNING_RATE = 1e-4
_TOKENS, _SAMPLES, _TINY_VOCABULARY = 16, 1000, 64
_LAYERS = {1: 6, 10: 110}  # By scale. With the embeddings, that makes 82 and 819 million parameters.


@dataclasses.dataclass(frozen=True)
class Workload:
    lora: bool
    scale: int
    tiny: bool

    def build_model(self):
        if self.tiny:
            sizes = {"n_layer": 1, "n_embd": 24, "vocab_size": _TINY_VOCABULARY}
        else:
            sizes = {"n_layer": _LAYERS[self.scale]}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        torch.manual_seed(0)
        with torch.device("meta"):  # The usual initialization would take longer than all that we time.
            model = transformers.GPT2LMHeadModel(config)
        model.to_empty(device="cpu")
        model.tie_weights()
        for parameter in model.parameters():
            parameter.detach().uniform_(-0.02, 0.02)
        if self.lora:
            return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        return model


def dataset():
    rows = torch.randint(_TINY_VOCABULARY, (_SAMPLES, _TOKENS), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.StackDataset(input_ids=rows, labels=rows)


def make_loader():
    return torch.utils.data.DataLoader(dataset(), batch_size=1, shuffle=True)


def make_optimizer(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, LEARNING_RATE, fused=True)


def is_last_step(steps):
    return steps % STEPS == 0
