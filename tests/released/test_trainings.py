"""Each kind of loop that a release stopped goes on just as that release itself went on.

`python -m tests.released.write` writes the fixtures.
"""

import contextlib
import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest

from preempt._checkpoint.disk.manifest import Manifest
from preempt._checkpoint.encoding.codec import decode
from preempt._checkpoint.formats.contents import Contents
from tests.released import trainings
from tests.support.processes import HUGGING_FACE, ROOT

FIXTURES = Path(__file__).with_name("fixtures")
# The same as in the callbacks' own tests, so that all fork from the same warm processes.
PRELOADS = {
    (): (),
    trainings.LIGHTNING: ("preempt.integrations.lightning", "torchdata.stateful_dataloader"),
    trainings.TRANSFORMERS: HUGGING_FACE,
}


def train(sandbox, name, *args, code=0):
    training = trainings.TRAININGS[name]
    if training.imports == trainings.TRANSFORMERS and not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    preload = PRELOADS[training.imports]
    ranks = sandbox.ranks(trainings.__file__, name, *args, size=training.ranks, preload=preload)
    assert ranks.wait(300) == [code] * training.ranks, ranks.output
    return ranks


@pytest.mark.parametrize("name", trainings.TRAININGS)
@pytest.mark.parametrize("release", sorted(path.name for path in FIXTURES.glob("format-*")))
def test_a_stopped_run_goes_on(release, name, sandbox):
    shutil.copytree(FIXTURES / release / name, sandbox.folder, dirs_exist_ok=True)
    ranks = train(sandbox, name)
    for rank, expected in enumerate(json.loads((sandbox.folder / "expected.json").read_text())):
        found = json.loads((sandbox.folder / f"notes-{rank}.json").read_text())
        assert found["source"] == str(ROOT / "preempt")
        assert found["notes"] == expected["notes"]
        assert found["warnings"] == expected["warnings"], ranks.output


def stored_keys(checkpoint):
    def paths(node, path):
        yield path
        if isinstance(node, dict):
            for key, child in node.items():
                yield from paths(child, (*path, key))

    with contextlib.closing(Contents(checkpoint, Manifest.read(checkpoint))) as contents:
        return set(paths(decode(contents.of_rank(0)), ()))


@pytest.mark.parametrize(
    "name",
    ["stream_in_persistent_workers", "replayed_stream", "lightning_stream", "transformers_between_epochs"],
)
def test_a_stop_stores_every_key_of_the_newest_format(name, sandbox):
    """This also covers the few whose values no training shows, such as Lightning's `_first_loop_iter`."""
    (released,) = max(FIXTURES.glob("format-*")).glob(f"{name}/run/step-*")
    train(sandbox, name, "--stop", code=75)
    missing = stored_keys(released) - stored_keys(sandbox.folder / "run" / released.name)
    # Those two only described state that was not saved. Today's checkpoints hold the state itself.
    assert {path[-1] for path in missing} <= {"attributes", "untracked_optimizers"}


def test_no_fixture_names_a_folder_of_the_machine_that_wrote_it():
    for path in filter(Path.is_file, FIXTURES.rglob("*")):
        found = re.findall(rb"/(?:home|root|work|Users|tmp)/[\w.-]+", path.read_bytes())
        assert set(found) <= {b"/tmp/preempt-fixture"}, path
