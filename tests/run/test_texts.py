"""Which arguments tell two trainings apart, and which only say where and when a job runs."""

import time

import pytest

from preempt._run import texts

NOW, LATER = time.localtime(), time.localtime(time.time() + 77)
FORMATS = ("%Y%m%d_%H%M%S", "%Y-%m-%d/%H-%M-%S", "%b%d_%H-%M-%S", "%m%d-%H%M%S", "%d.%m.%Y %H:%M", "%s")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *(
            pytest.param(*(f"--out=a/{time.strftime(each, moment)}" for moment in (NOW, LATER)), id=each)
            for each in FORMATS
        ),
        ("--url=tcp://10.0.0.1:4000", "--url=tcp://10.0.0.2:4017"),
        ("--data=/tmp/tmp.Ab3dE6gH9j/x", "--data=/tmp/tmp.Zz9yX8wV7u/x"),
        ("--master_port=1", "--master_port=2"),
        ("--hours-left=3.5", "--hours-left=1.5"),
        ("db.dbPassword=1", "db.dbPassword=2"),
    ],
)
def test_what_does_not_count(one, other):
    assert texts.of_command_line([one]) == texts.of_command_line([other])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--cutoff=2019-03-01", "--cutoff=2019-09-01"),
        ("--layers=16-32-16", "--layers=10-20-30"),
        ("--tokens=1000000000", "--tokens=3000000000"),
        ("--token_dropout=0.1", "--token_dropout=0.2"),
        ("--label_key=age", "--label_key=sex"),
        ("--hidden_nodes=64", "--hidden_nodes=32"),
        ("--ckpt_path=a.pt", "--ckpt_path=b.pt"),
        ("--lora_rank=8", "--lora_rank=16"),
    ],
)
def test_what_counts(one, other):
    assert texts.of_command_line([one]) != texts.of_command_line([other])


def test_the_jobs_id_and_its_node_do_not_count(monkeypatch):
    found = []
    for job, node in (("4711", "gpu07"), ("4712", "gpu11")):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURMD_NODENAME", node)
        found.append(texts.of_command_line(["--data", f"/scratch/{job}/data", f"tcp://{node}:{job}"]))
    assert found[0] == found[1]
