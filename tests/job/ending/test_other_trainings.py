"""Which of a job's trainings a requeue waits for. Those here stand on another node."""

import pytest

from preempt._job.ending.other_trainings import OtherTrainings
from preempt._job.state.journal import Journal
from preempt._run import lock


@pytest.fixture
def journal(tmp_path):
    return Journal(None, str(tmp_path))


def start_training(journal, folder):
    folder.mkdir(exist_ok=True)
    journal.add("training", token=folder.name, dir=str(folder), attempt=0, process={"namespace": "far"})
    return lock.Lock(folder, "7", "1.0.0")


@pytest.mark.parametrize("users_files", [(), ("lock",)])
def test_a_training_is_waited_for_until_it_lets_go_of_its_folder(tmp_path, journal, users_files):
    (folder := tmp_path / "run").mkdir()
    for name in users_files:
        (folder / name).write_text("mine")
    held, others = start_training(journal, folder), OtherTrainings(journal, silence_s=600)
    assert others.ask_to_stop() == others.ask_to_stop() == [str(folder)]
    assert len(list(folder.glob("requests/*.ask"))) == 1
    held.release()
    assert others.ask_to_stop() == []


def test_a_request_that_cannot_be_written_ends_no_wait_and_is_tried_again(tmp_path, journal):
    folders = [tmp_path / name for name in "ab"]
    locks, others = [start_training(journal, each) for each in folders], OtherTrainings(journal, 600)
    (obstacle := folders[0] / "requests").touch()
    assert sorted(others.ask_to_stop()) == [*map(str, folders)]
    obstacle.unlink()
    others.ask_to_stop()
    assert [len(list(folder.glob("requests/*.ask"))) for folder in folders] == [1, 1]
    for held in locks:
        held.release()
