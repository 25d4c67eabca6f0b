"""A job stops, saves and resumes when any one private name of torch, or of a loader's package, is gone."""

import ast
import json
import re

import pytest
import torch

import preempt
from preempt._base import private_names
from preempt._torch import private_api
from tests.data.harness import JOBS
from tests.data.renaming import renamed
from tests.support.processes import ROOT

FEATURES = {
    name: value for name, value in vars(private_api).items() if isinstance(value, private_api.TorchFeature)
}
RANKS = {
    "DDP_BUCKETS": 3,
    "DDP_STATIC_GRAPH": 3,
    "DEFAULT_STORE": 2,
    "COLLECTIVE_COUNTS": 2,
    "GROUP_TIMEOUT": 2,
    "FLIGHT_RECORDER": 2,
}
NEEDS = {
    "TORCHDATA": "torchdata",
    "FABRIC": "lightning",
    "ACCELERATE": "accelerate",
    "ACCELERATOR": "accelerate",
}


@pytest.mark.parametrize("feature", [each for each in FEATURES if each != "LAZY_LOAD"])
@pytest.mark.soak_cases("FORK_SERVER")
def test_a_job_resumes_without_each_name_and_rank_0_names_it_once(sandbox, feature):
    if feature in NEEDS:
        pytest.importorskip(NEEDS[feature])
    if feature in ("DEFAULT_STORE", "FLIGHT_RECORDER") and torch.__version__ < "2.7":
        pytest.skip("this torch lacks the name, or the public way that stands in for it")
    size = RANKS.get(feature, 1)
    ranks = sandbox.ranks(JOBS / "renamed.py", feature, size=size)
    assert ranks.wait() == [0] * size, ranks.output
    for rank in range(size):
        results = json.loads((sandbox.folder / f"results-{rank}.json").read_text())
        whole = results["whole"]
        assert whole["warned"] == []
        for name in FEATURES[feature].names:
            first, second = results[name]["attempts"]
            assert (first["code"], second["code"]) == (75, 0), name
            assert first["seen"] + second["seen"] == whole["seen"] != first["seen"], name
            assert second["weights"] == pytest.approx(whole["weights"], rel=1e-4), name
            named = [each.rpartition(".")[2] for each in results[name]["warned"]]
            assert named == ([re.split("[.:]", name)[-1]] if rank == 0 and FEATURES[feature].lost else []), (
                name
            )


@pytest.mark.parametrize("name", private_api.LAZY_LOAD.names)
def test_a_checkpoint_of_format_1_loads_without_the_names_that_only_it_needs(name, caplog, monkeypatch):
    monkeypatch.setattr(private_names, "_said", type(private_names._said)())
    word = name.rpartition(":")[2]
    with renamed(word, ("torch.serialization",)):
        state = preempt.load(ROOT / "tests/checkpoint/fixtures/format-1/step-3", "model")
    assert state["weight"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert [record.missing_name.rpartition(".")[2] for record in caplog.records] == [word]


def test_every_private_name_that_the_file_uses_is_probed():
    tree = ast.parse((ROOT / "preempt/_torch/private_api.py").read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    probed = {word for each in FEATURES.values() for name in each.names for word in re.split("[.:|]", name)}
    assert {name for name in used if re.match("_[^_]", name)} <= probed
