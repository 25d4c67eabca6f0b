"""Checkpoints that earlier versions wrote still load, and the manual's recipe reads them."""

import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file

import preempt
from preempt import per_rank
from preempt._checkpoint.disk.manifest import FORMAT
from preempt._checkpoint.formats import format1
from preempt._checkpoint.formats.stored import Reader
from preempt._tools.cli import main
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import JOBS, Run, frozen
from tests.support.docs import python_blocks

FIXTURES = Path(__file__).with_name("fixtures")
WEIGHT = torch.arange(6.0).view(3, 2)


@pytest.fixture(params=[*range(1, FORMAT + 1), "today's"])
def folder(request, sandbox, monkeypatch):
    if request.param == "today's":
        ranks = sandbox.ranks(JOBS / "fixture.py")
        assert ranks.wait() == [0, 0], ranks.output
    else:
        shutil.copytree(FIXTURES / f"format-{request.param}", sandbox.folder / "run")
    monkeypatch.chdir(sandbox.folder)
    return sandbox.folder / "run"


def test_each_format_loads(folder):
    model, *layers = (torch.nn.Linear(2, 3, bias=False) for _ in range(3))
    replicated = torch.nn.Sequential(*layers)
    optimizer, zero = (torch.optim.SGD(module.parameters()) for module in (model, replicated))
    extra, mine = {}, {}
    found = Run(folder).restore(
        model=model, optimizer=optimizer, replicated=replicated, zero=zero, extra=extra, mine=per_rank(mine)
    )
    assert (found.step, found.world_size, found.info, found.private) == (3, 2, {"at": 3}, {"rank": 0})
    assert extra == {"best": np.float32(0.5), "where": Path("a/b"), "seen": Counter(a=2), "loss": 0}
    assert mine == {"rank": 0}
    assert (found.path / "note-1.txt").read_text() == "hello\n"
    for layer, owner in ((model, optimizer), *((layer, zero) for layer in layers)):
        assert torch.equal(layer.weight, WEIGHT)
        assert torch.equal(owner.state[layer.weight]["momentum_buffer"], 2 * WEIGHT)


def test_each_format_is_as_the_manual_says(folder):
    recipe = {"model": torch.nn.Linear(2, 3, bias=False)}
    exec(python_blocks("docs/checkpoints.md")[1], recipe)
    assert torch.equal(recipe["model"].weight, WEIGHT)
    for name, count in (("optimizer", 1), ("zero", 2)):
        state = preempt.load("run/step-3", name)["state"]
        assert frozen(state=state) == frozen(state={i: {"momentum_buffer": 2 * WEIGHT} for i in range(count)})
    assert preempt.load("run/step-3", "mine", rank=1) == {"rank": 1}
    extra = {"best": np.float32(0.5), "where": Path("a/b"), "seen": Counter(a=2), "loss": 1}
    assert preempt.load("run/step-3", "extra", rank=1) == extra
    assert main(["export", "run/step-3", "out.safetensors"]) == 0
    assert frozen(state=load_file("out.safetensors")) == frozen(state={"weight": WEIGHT})

    fields = json.loads((folder / "step-3/preempt-manifest.json").read_text())
    assert fields.pop("xxh3_128") == xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())
    assert len(fields["files"]) == {1: 8, 2: 6}[fields["format"]]
    for name, entry in fields["files"].items():
        data = (folder / "step-3" / name).read_bytes()
        assert entry == {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}


@pytest.mark.parametrize(("block", "file"), [(0, "preempt/state.bin"), (2, "notes.txt")])
def test_the_manuals_scripts_save_and_resume(sandbox, block, file):
    script = sandbox.folder / "train.py"
    script.write_text(python_blocks("docs/checkpoints.md")[block])
    for _ in range(2):
        process = sandbox.python(script)
        assert process.wait() == 0, process.output
        assert (sandbox.folder / "run/step-3" / file).is_file()


def test_the_metadata_of_shards_may_name_only_its_own_types(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Counter()))
    with pytest.raises(CheckpointError, match=r"collections\.Counter, which is not loaded"):
        format1.distributed_tensors(tmp_path, Reader())
