"""`preempt.load` and `preempt export`, on the checkpoints of the plain guard and of the frameworks."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import preempt
from preempt._checkpoint.encoding.codec import decode
from preempt._tools.cli import main
from tests.checkpoint.helpers import flip_bit, frozen, network

RELEASED = Path(__file__).parents[1] / "released/fixtures"


def exported(checkpoint, out, *options):
    assert main(["export", str(checkpoint), str(out), *options]) == 0
    return load_file(out)


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_a_compiled_model_with_tied_weights_loads_strictly_from_the_file(run, tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), network().bfloat16(), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    model.register_buffer("turned", torch.rand(3, 4).t())
    model.register_buffer("empty", torch.empty(0, 2))
    path = run.save(1, net=nn.DataParallel(torch.compile(model, backend="eager"))).path
    assert_equal(exported(path, tmp_path / "out.safetensors"), model.state_dict())
    loaded = preempt.load(path, "net")
    assert loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()


def test_a_dict_is_exported_by_its_name_without_what_is_no_tensor(run, tmp_path, caplog):
    sums = [torch.tensor(n) for n in range(300)]
    path = run.save(1, best={"weights": {"w": torch.ones(2)}, "loss": 0.5}, log={"sums": sums}).path
    assert_equal(exported(path, tmp_path / "a.safetensors", "--name", "best"), {"weights.w": torch.ones(2)})
    assert "leaves out what is no tensor, with all that it holds: loss" in caplog.text
    assert exported(path, tmp_path / "b.safetensors", "--name", "log")["sums.299"] == 299


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run/step-1 taken.safetensors", "taken.safetensors exists already"),
        ("run/step-1 link.safetensors", "link.safetensors exists already"),
        ("run/step-1 out.pt", "does not end in .safetensors"),
        ("run/step-1 no/out.safetensors --name actor", "No such file or directory"),
        ("run/step-9 out.safetensors", "step-9 does not exist"),
        ("run out.safetensors", "such as run/step-2"),
        ("run/step-2 out.safetensors", "does not match its checksum"),
        ("run/step-1 out.safetensors", "holds the modules actor, critic. Choose one with --name"),
        (
            "run/step-1 out.safetensors --name actr",
            "nothing under the name 'actr'. It holds 'actor', 'critic'",
        ),
        ("run/step-1 out.safetensors --name counts", "counts holds no tensor"),
        ("run/step-1 out.safetensors --name graph", "cannot hold graph['edges']"),
        ("run/step-1 out.safetensors --rank 1", "has no rank 1"),
    ],
)
def test_bad_input_is_explained_and_changes_no_file(run, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    graph = {"edges": torch.eye(2).to_sparse()}
    run.save(1, actor=network(), critic=network(), counts={"a": 1}, graph=graph)
    flip_bit(run.save(2, model=network()).path / "preempt/state.bin")
    Path("taken.safetensors").write_text("mine")
    Path("link.safetensors").symlink_to("nowhere")
    before = sorted(tmp_path.iterdir())
    assert main(["export", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(tmp_path.iterdir()) == before and Path("taken.safetensors").read_text() == "mine"


@pytest.mark.parametrize("release", ["format-1", "format-1-release-0.2"])
def test_the_released_checkpoints_give_all_that_torch_finds_in_them(release, tmp_path):
    paths, sources = sorted((RELEASED / release).rglob("step-*")), set()
    for number, path in enumerate(paths):
        expected = torch.load(path / "preempt/state.pt")
        if (path / "lightning.ckpt").exists():
            expected = {"model": torch.load(path / "lightning.ckpt")["state_dict"]}
            sources.add("Lightning")
        elif (path / "model.safetensors").exists():
            expected = {"model": load_file(path / "model.safetensors")}
            sources.add("Trainer")
        for name, state in expected.items():
            assert frozen(state=preempt.load(path, name)) == frozen(state=decode(state))
        if "model" in expected:
            assert_equal(exported(path, tmp_path / f"{number}.safetensors"), expected["model"])
    assert sources == {"Lightning", "Trainer"}
