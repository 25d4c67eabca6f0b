import json
import shutil

import pytest
import torch

from preempt.errors import CheckpointError
from tests.checkpoint.helpers import JOBS, Run, flip_bit


def note(text):
    return lambda folder: (folder / "note.txt").write_text(text)


def save(run, step, value=None, hooks=()):
    return run.save(step, hooks, state={"value": step if value is None else value, "w": torch.ones(5000)})


def test_a_checkpoint_comes_back_with_all_that_went_in(run):
    saved = run.save(7, private={"rng": [torch.arange(3), (1, None)]}, state={"value": 1})
    assert (saved.path, saved.step) == (run.folder / "step-7", 7)
    assert saved.bytes == sum(path.stat().st_size for path in (saved.path / "preempt").iterdir())
    found = run.restore(state={})
    assert (found.path, found.step, found.world_size, found.objects) == (saved.path, 7, 1, ("state",))
    assert found.info == {"at": 7}
    assert repr(found.private) == "{'rng': [tensor([0, 1, 2]), (1, None)]}"


def test_a_run_may_track_nothing(run):
    assert run.restore() is None
    assert run.names() == []
    run.save(3)
    assert run.restore().step == 3


def test_keep_counts_steps_and_spares_what_is_not_ours(run):
    foreign = ["step-1/mine.pt", "step-2", "step-9-best/preempt-manifest.json", ".preempt-staging-mine/a"]
    for name in foreign:
        (run.folder / name).parent.mkdir(exist_ok=True)
        (run.folder / name).write_text("mine")
    assert run.restore(state={}) is None
    for step in (1, 2, 8, 9, 10, 10):
        save(run, step)
    assert run.names() == [".preempt-staging-mine", "step-1", "step-10", "step-2", "step-9", "step-9-best"]
    assert [(run.folder / name).read_text() for name in foreign] == ["mine"] * 4
    assert run.value() == 10


def test_a_step_whose_name_the_user_took_is_saved_beside_it(run):
    (run.folder / "step-5").mkdir()
    (run.folder / "step-5/sample.png").touch()
    for value in "ab":
        assert save(run, 5, value).path.name == "step-5.preempt-1"
        assert run.value() == value
    assert run.names() == ["step-5", "step-5.preempt-1"]


def test_files_added_to_a_checkpoint_outlive_it(tmp_path):
    run = Run(tmp_path, keep=1)
    (save(run, 1, hooks=[note("a")]).path / "eval.json").touch()
    assert run.value() == 1
    save(run, 2)
    assert [path.name for path in (tmp_path / "step-1").iterdir()] == ["eval.json"]


def test_a_linked_checkpoint_is_loaded_and_never_pruned(tmp_path):
    source, run = Run(tmp_path / "source"), Run(tmp_path / "run", keep=1)
    (run.folder / "step-1").symlink_to(save(source, 1).path)
    assert run.value() == 1
    save(run, 2)
    assert source.value() == 1


def test_one_step_can_be_saved_again(run):
    save(run, 4)
    for value in "abc":
        assert save(run, 5, value).path.name == "step-5"
        assert run.value() == value
    assert run.names() == ["step-4", "step-5"]


DAMAGES = {
    "flipped": flip_bit,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "name", ["preempt/state.bin", "preempt/rank-0.bin", "preempt-manifest.json", "note.txt"]
)
def test_a_damaged_checkpoint_is_skipped_by_name(run, caplog, name, damage):
    save(run, 1)
    DAMAGES[damage](save(run, 2, hooks=[note("x" * 99)]).path / name)
    assert run.value() == 1
    assert str(run.folder / "step-2" / name) in caplog.text


def test_a_changed_number_in_the_manifest_is_damage(run):
    save(run, 1)
    manifest = save(run, 2).path / "preempt-manifest.json"
    manifest.write_text(manifest.read_text().replace('"at": 2', '"at": 3'))
    assert run.value() == 1


def test_a_damaged_checkpoint_is_kept_but_no_longer_counts(tmp_path):
    save(Run(tmp_path), 10)
    flip_bit(save(Run(tmp_path), 20).path / "preempt/state.bin")
    run = Run(tmp_path, keep=1)
    assert run.value() == 10
    for step in (15, 20):
        save(run, step, "again")
        assert run.names() == [f"step-{step}", "step-20.damaged-1"]
        assert run.value() == "again"


def test_with_none_readable_the_run_does_not_start_from_zero(run):
    for step in (1, 2):
        flip_bit(save(run, step).path / "preempt/state.bin")
    files = run.snapshot()
    with pytest.raises(
        CheckpointError, match=r"is readable: .*step-2/preempt/state.bin.*step-1/preempt/state"
    ):
        run.value()
    assert run.snapshot() == files


def test_a_newer_format_is_refused_by_name_and_never_pruned(run):
    save(run, 1)
    manifest = save(run, 2).path / "preempt-manifest.json"
    manifest.write_text(json.dumps({"format": 3}))
    with pytest.raises(CheckpointError, match=r"step-2 has checkpoint format 3.*up to format 2"):
        run.value()
    for step in (3, 4, 5):
        save(run, step)
    assert manifest.exists()


def test_hooks_may_write_anything_under_any_name_but_ours(run):
    def hook(folder):
        (folder / "deep/er").mkdir(parents=True)
        (folder / "deep/er/state.pt").write_text("a")
        (folder / "state.pt").write_text("b")
        (folder / "link").symlink_to("state.pt")

    path = save(run, 1, hooks=[hook]).path
    assert run.restore(state={}).path == path
    assert [(path / name).read_text() for name in ("deep/er/state.pt", "link")] == ["a", "b"]
    for name in ("preempt", "preempt-manifest.json"):
        with pytest.raises(CheckpointError, match=f"step-2: a hook wrote {name},"):
            save(run, 2, hooks=[lambda folder, name=name: (folder / name).touch()])
    save(run, 2)
    save(run, 3)
    assert run.names() == ["step-2", "step-3"]


def test_a_failing_hook_leaves_the_last_checkpoint_and_nothing_else(run):
    save(run, 1)
    with pytest.raises(CheckpointError, match=r"step-1: the hook .*lambda.* raised ZeroDivision") as caught:
        save(run, 1, "new", [note("a"), lambda _: 1 / 0])
    assert isinstance(caught.value.__cause__.__cause__, ZeroDivisionError)
    assert run.names() == ["step-1"]
    assert run.value() == 1


def test_a_folder_that_vanished_is_named(run):
    shutil.rmtree(run.folder)
    with pytest.raises(CheckpointError, match=f"could not save {run.folder}/step-1: FileNotFoundError"):
        save(run, 1)


def test_a_kill_at_any_stage_leaves_the_old_checkpoint_or_the_new(sandbox):
    job = sandbox.python(JOBS / "kills.py")
    assert job.wait() == 0, job.output


def test_a_full_disk_and_a_read_only_folder_are_named(sandbox):
    job = sandbox.python(JOBS / "disk.py")
    assert job.wait() == 0, job.output
