"""Which of a job's trainings a requeue waits for. Those here stand on another node."""

import json

import pytest

from preempt._run import lock, run_dir, siblings
from preempt._run.run import RunInfo
from preempt._run.run_dir import RunDir
from preempt.slurm.job import Allocation


@pytest.fixture
def training(tmp_path):
    """Starts a training in a folder, and returns its lock."""
    env = {"SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": str(tmp_path), "SLURM_RESTART_COUNT": "1"}
    job, undo = Allocation.from_environment(env), []

    def start(folder):
        folder.mkdir(exist_ok=True)
        run = RunInfo.read(RunDir(folder, False, str(folder)), job, [], None)
        undo.append(announcement := siblings.announced(job, run))
        announcement.__enter__()
        for note in run_dir.slurm_folder(job).glob(".training-*"):
            note.write_text(json.dumps({**json.loads(note.read_text()), "namespace": "far"}))
        return lock.Lock(folder, job.id, job.restarts)

    start.job = job
    yield start
    for announcement in undo:
        announcement.__exit__(None, None, None)


@pytest.mark.parametrize("users_files", [(), ("lock",)])
def test_a_training_is_waited_for_until_it_lets_go_of_its_folder(tmp_path, training, users_files):
    (folder := tmp_path / "run").mkdir()
    for name in users_files:
        (folder / name).write_text("mine")
    held, others = training(folder), siblings.Siblings(training.job, silence_s=600)
    assert others.ask_to_stop() == others.ask_to_stop() == [str(folder)]
    assert len(list(folder.glob("requests/*.ask"))) == 1
    held.release()
    assert others.ask_to_stop() == []


def test_a_request_that_cannot_be_written_ends_no_wait_and_is_tried_again(tmp_path, training):
    folders = [tmp_path / name for name in "ab"]
    locks, others = [*map(training, folders)], siblings.Siblings(training.job, silence_s=600)
    (obstacle := folders[0] / "requests").touch()
    assert sorted(others.ask_to_stop()) == [*map(str, folders)]
    obstacle.unlink()
    others.ask_to_stop()
    assert [len(list(folder.glob("requests/*.ask"))) for folder in folders] == [1, 1]
    for held in locks:
        held.release()
