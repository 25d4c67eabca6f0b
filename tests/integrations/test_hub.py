"""The Trainer's uploads to the Hub, which are stubbed here, take no run's folder along."""

import concurrent.futures
import importlib.util
import os
from pathlib import Path
from unittest import mock

import pytest

from tests.support.processes import HUGGING_FACE

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
THEIRS = {"config.json", "model.safetensors", "training_args.bin", "README.md", "notes/run.json", "lock"}


def uploads_of(folder, output_dir):
    """The files that training and a later trainer's push take from `output_dir`."""
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    from tests.integrations.transformers_job import make_trainer

    uploads = []

    def upload_folder(_api, *, folder_path, ignore_patterns=None, path_in_repo=None, **_):
        files = [
            str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()
        ]
        if path_in_repo is None:
            uploads.append(set(filter_repo_objects(files, ignore_patterns=ignore_patterns)))
        done = concurrent.futures.Future()
        done.set_result(None)
        return done

    def trainer():
        args = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "epoch"}
        made = make_trainer("hub", [], args=args, options={"dir": folder, "save_every_steps": 1})
        made.args.output_dir = output_dir
        return made

    (Path(output_dir) / "notes").mkdir(parents=True)
    for name in ("notes/run.json", "lock"):
        (Path(output_dir) / name).write_text("{}")
    create_repo = mock.Mock(return_value=mock.Mock(repo_id="me/model"))
    with mock.patch.multiple(huggingface_hub.HfApi, upload_folder=upload_folder, create_repo=create_repo):
        trainer().train()
        trainer().push_to_hub()
    return uploads


@pytest.mark.soak_cases("the same", "default")
@pytest.mark.parametrize(
    ("folder", "output_dir"),
    [("out/a [1]/run", "out"), ("out", "out"), (None, ".")],
    ids=["inside", "the same", "default"],
)
def test_no_upload_holds_a_file_of_ours(sandbox, folder, output_dir):
    def story():
        os.mkdir("work")
        os.chdir("work")
        uploads = uploads_of(folder, output_dir)
        assert list(Path(output_dir).rglob("step-*/preempt-manifest.json"))
        assert len(uploads) == 3 and set().union(*uploads) == THEIRS, uploads

    process = sandbox.call(story, preload=HUGGING_FACE, env={"HF_HUB_OFFLINE": "1"})
    assert process.wait(300) == 0, process.output
