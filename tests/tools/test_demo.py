import importlib.util
import subprocess
import sys
import zipfile

import pytest

from preempt._tools.demo import corpus
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The built wheel, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, timeout=120)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    def files(root):
        found = (path for name in ("preempt", "hydra_plugins") for path in (root / name).rglob("*"))
        return {path.relative_to(root) for path in found if path.is_file() and path.suffix != ".pyc"}

    assert files(wheel) == files(ROOT)


def test_the_wheels_demo_learns_stops_resumes_and_leaves_nothing(cli, sandbox, wheel):
    (temporary := sandbox.folder / "tmp").mkdir()
    env = {"TMPDIR": temporary, "PREEMPT_MODE": "hands_off", "SLURM_JOB_ID": "7", "PYTHONIOENCODING": "ascii"}
    lines = cli.run("demo", env={**env, "PYTHONPATH": wheel}).splitlines()
    losses = [float(line.split()[3]) for line in lines if " loss " in line]
    assert losses[-1] < losses[0] / 2
    story = [
        next(n for n, line in enumerate(lines) if words in line)
        for words in ("reaches rank 1 alone", "exit code 75", "resumed from the checkpoint", "Exact: ")
    ]
    assert story == sorted(story)
    undisturbed, resumed = (line.split()[-1] for line in lines if " weights " in line)
    assert undisturbed == resumed and len(resumed) == 32
    assert max(map(len, lines)) <= 80
    assert sorted(path.name for path in sandbox.folder.iterdir()) == ["logs", "tmp"]
    assert not list(temporary.iterdir())


def test_a_python_with_no_documentation_has_text_too(monkeypatch):
    usual = corpus.read()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert corpus.read() != usual and len(corpus.read()) > 100_000
