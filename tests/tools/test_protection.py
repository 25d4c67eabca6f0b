"""A drill changes no file that was there before, on machines with and without namespaces."""

import functools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from preempt._tools.drill.protection import landlock, working_copy
from preempt._tools.drill.protection.srun import with_prefix
from tests.support.processes import fork_server, pack
from tests.tools.conftest import HERE

OLD = "a week of compute"
ONE_STOP = ("--steps", 6, "--stops", 1)


@functools.cache
def allows_overlays():
    with tempfile.TemporaryDirectory() as folder:
        script = "mount -t tmpfs t $0 && cd $0 && mkdir a b c && mount -t overlay o -o $1 a"
        command = ["unshare", "-rm", "sh", "-c", script, folder, "lowerdir=a,upperdir=b,workdir=c,userxattr"]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0


def on(machine):
    """The words that make this a machine of that kind."""
    if machine == "no-namespaces" and not landlock.is_available():
        pytest.skip("this kernel has no Landlock")
    if machine in ("as-it-is", "unprivileged") and not allows_overlays():
        pytest.skip("this machine allows no overlay in a user namespace")
    return [sys.executable, "-S", HERE / "machine.py", machine]


def drill(sandbox, launcher, *words, code, env=None):
    process = sandbox.start(*launcher, sys.executable, "-m", "preempt", "drill", "--json", *words, env=env)
    assert process.wait(300) == code, process.output
    return process.output if code == 2 else json.loads(process.output)


def snapshot(folder):
    found = (path for path in folder.rglob("*") if "logs" not in path.parts)
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


@pytest.fixture
def elsewhere(tmp_path_factory):
    """A folder of the user's that is not below the working folder."""
    folder = tmp_path_factory.mktemp("odd name, with:marks")
    (folder / "model.pt").write_text(OLD)
    return folder


def write_in_every_way():
    Path("out/metrics.json").write_text("new")
    np.save("out/predictions.npy", np.zeros(3))
    torch.save(1, "out/model.pt")
    assert torch.load("out/model.pt") == 1
    with sqlite3.connect("out/study.db") as database:
        database.execute("create table if not exists trials (loss)")
    Path("new.txt").write_text("new")
    os.replace("new.txt", "out/large.bin")
    Path("out/DONE").unlink(missing_ok=True)
    shutil.rmtree("old", ignore_errors=True)
    os.makedirs("old/again", exist_ok=True)
    subprocess.run(["sh", "-c", 'echo new >>out/train.log; echo new >"$HOME/.cache/lock"'], check=True)
    tempfile.TemporaryFile().close()


@pytest.mark.parametrize("machine", ["unprivileged", "no-namespaces"])
def test_a_finished_runs_files_stay_whichever_library_writes(cli, sandbox, machine):
    names = "metrics.json", "predictions.npy", "model.pt", "train.log", "DONE"
    for name in (*(f"out/{name}" for name in names), "old/step-1/model.pt", "home/.cache/lock"):
        (sandbox.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (sandbox.folder / name).write_text(OLD)
    (sandbox.folder / "out/large.bin").write_bytes(bytes(2 << 20))
    (sandbox.folder / "out/study.db").touch()
    before = snapshot(sandbox.folder)
    env = {"DEED": pack(write_in_every_way), "HOME": sandbox.folder / "home"}
    report = drill(sandbox, on(machine), *ONE_STOP, "--", *cli.warm("subject.py"), code=0, env=env)
    assert report["notes"] == [] and snapshot(sandbox.folder) == before


@pytest.mark.parametrize("machine", ["as-it-is", "unprivileged"])
def test_the_view_holds_all_folders_and_keeps_the_users_id(sandbox, elsewhere, machine):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        script = 'for file; do echo new >"$file"; cat "$file"; done; id -u; pwd'
        command = ["sh", "-ec", script, "sh", elsewhere / "model.pt", shared.name]
        report = drill(sandbox, on(machine), "--", *command, code=4)
        assert report["output"].splitlines() == ["new", "new", str(os.getuid()), str(sandbox.folder)]
        assert (elsewhere / "model.pt").read_text() == OLD and shared.read() == b""


def test_the_view_holds_mounts_below_the_working_folder(sandbox):
    (sandbox.folder / "data").mkdir()
    (sandbox.folder / "model.pt").write_text(OLD)
    script = 'mount -t tmpfs t data; echo old >data/index; "$@"; cp data/index logs'
    launcher = [*on("unprivileged"), "unshare", "-rm", "sh", "-c", script, "sh"]
    command = "cat data/index; for file in data/index model.pt new.pt; do echo new >$file; cat $file; done"
    report = drill(sandbox, launcher, "--", "sh", "-ec", command, code=0)
    assert report["output"].split() == ["old", "new", "new", "new"]
    assert (sandbox.folder / "logs/index").read_text() == "old\n"
    assert (sandbox.folder / "model.pt").read_text() == OLD and not (sandbox.folder / "new.pt").exists()


@pytest.mark.skipif(os.getuid() != 0, reason="in a chroot, only root can make a view")
def test_the_view_holds_inside_a_chroot(sandbox, tmp_path_factory):
    (sandbox.folder / "model.pt").write_text(OLD)
    script = 'mount --rbind / "$0" && exec chroot "$0" env --chdir "$PWD" "$@"'
    launcher = [*on("as-it-is"), "unshare", "-m", "sh", "-c", script, tmp_path_factory.mktemp("root")]
    report = drill(sandbox, launcher, "--", "sh", "-ec", "echo new >model.pt; cat model.pt", code=4)
    assert report["output"].split() == ["new"]
    assert (sandbox.folder / "model.pt").read_text() == OLD


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder to another group")
def test_the_view_takes_writes_below_another_groups_folder(sandbox, tmp_path_factory):
    path = tmp_path_factory.mktemp("project")
    os.chown(path, -1, 4321)
    (sandbox.folder / "train.sh").write_text(f"cd {path} && echo new >model.pt && cat model.pt")
    assert drill(sandbox, on("unprivileged"), "--", "sh", "train.sh", code=4)["output"] == "new"
    assert snapshot(path) == {}


def test_landlock_refuses_what_the_copy_cannot_take(sandbox, elsewhere):
    (sandbox.folder / "large.bin").write_bytes(bytes(2 << 20))
    (sandbox.folder / "link").symlink_to(elsewhere)
    before = snapshot(sandbox.folder), snapshot(elsewhere)
    writes = [
        "echo new >large.bin",
        "rm link/model.pt",
        "mv link/model.pt here.pt",
        "ln link/model.pt hard.pt",
        f"{sys.executable} -Sc 'import os; os.truncate(\"link/model.pt\", 0)'",
        'echo new >"$0"',
    ]
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        script = "".join(f"({write}) && echo done\n" for write in writes)
        report = drill(sandbox, on("no-namespaces"), "--", "sh", "-c", script, shared.name, code=4)
        assert shared.read() == b""
    assert "done" not in report["output"].split() and "by a relative path" in report["notes"][0]
    assert (snapshot(sandbox.folder), snapshot(elsewhere)) == before


def test_with_no_protection_it_refuses_to_start_unless_it_is_told_to(sandbox):
    command = ("--", "touch", "made")
    assert "add --unprotected" in drill(sandbox, on("no-protection"), *command, code=2)
    assert snapshot(sandbox.folder) == {}
    drill(sandbox, on("no-protection"), "--unprotected", *command, code=4)
    assert (sandbox.folder / "made").exists()


def test_a_guard_that_a_service_has_started_is_refused(sandbox):
    ask_the_server = (
        "import os, sys; from tests.support.zygote import Child; "
        "sys.exit(Child(sys.argv[1], sys.argv[2:], cwd=os.getcwd(), env=dict(os.environ)).wait())"
    )
    command = [sys.executable, "-c", ask_the_server, fork_server(), HERE / "subject.py"]
    assert "a service outside the drill" in drill(sandbox, [], "--", *command, code=4)["output"]


def test_a_copy_links_to_a_large_folder_and_to_what_lies_above(tmp_path, monkeypatch):
    monkeypatch.setattr(working_copy, "_MAX_ENTRIES", 4)
    for name in ("data/x", "code/out/model.pt", *(f"code/images/{number}" for number in range(5))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(OLD)
    working_copy.make([tmp_path / "code"], tmp_path / "root", scratch=tmp_path / "root")
    copy = working_copy.path_below(tmp_path / "root", tmp_path / "code")
    assert (copy / "images").is_symlink() and (copy / "../data/x").read_text() == OLD
    assert (copy / "out/model.pt").resolve() == copy / "out/model.pt"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("python x.py -n 2", "-- ENTER python x.py -n 2"),
        ("-n 2 --mem 1G -l --gpus=1 sh x", "-n2 --mem=1G -l --gpus=1 -- ENTER sh x"),
        ("-p test --unbuffered sh x", "-ptest --unbuffered -- ENTER sh x"),
        ("-n1 -- sh x : -n2 sh y", "-n1 -- ENTER sh x : -n2 -- ENTER sh y"),
        ("--version", "--version"),
    ],
)
def test_each_task_of_srun_enters_the_protection(given, expected):
    assert with_prefix(given.split(), ["ENTER"]) == expected.split()
