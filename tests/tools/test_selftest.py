"""`preempt selftest` on a real Slurm and on none, and that each of its checks can fail."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest

from preempt._job.slurm.client import Reply
from preempt._tools.doctor import cluster
from preempt._tools.selftest import checks, free_port, jobs, sbatch_options
from preempt._tools.selftest.checks import SelftestRun
from tests.support.processes import calling, wait_for


def start(slurm, sandbox, *words, env=None):
    """Its report goes to a file, apart from its notes."""
    line = 'exec env --default-signal=INT "$@" >report'
    command = ("sh", "-c", line, "sh", sys.executable, "-m", "preempt", "selftest", *words)
    return sandbox.start(*command, env=slurm.env | (env or {}))


def report_of(sandbox):
    report = json.loads((sandbox.folder / "report").read_text())
    return report, {check["name"]: check["result"] for check in report["checks"]}


def test_it_passes_on_a_cluster_and_leaves_nothing(slurm, sandbox):
    other = slurm.sbatch("true\n", options=["--hold"])
    (scratch := sandbox.folder / "my 100%j $folder").mkdir()
    words = ("--json", "--size", 8, "--scratch", scratch, "-p", "nograce", "--", "--comment", "a b")
    process = start(slurm, sandbox, *words, env={"PREEMPT_DIR": "real", "SCANCEL_STATE": "PENDING"})
    assert process.wait(380) == 0, process.output + (sandbox.folder / "report").read_text()
    report, results = report_of(sandbox)
    assert results == dict.fromkeys(("warning", "kill", "cancel", "shared folder"), "passed") | {
        "GPUs": "skipped"
    }
    assert process.output.startswith("Three jobs, each with: sbatch --partition=nograce --nodes=2")
    assert "warning: job 2 is pending again" in process.output
    ended = {name: slurm.job(number) for name, number in report["jobs"].items()}
    assert {name: (job.state, job.restarts) for name, job in ended.items()} == {
        "warning": ("COMPLETED", 1),
        "kill": ("COMPLETED", 1),
        "cancel": ("CANCELLED", 0),
    }
    assert (
        report["save_bytes_per_s"] > 0 and report["signal_to_saved_s"] > 0 and report["requeue_delay_s"] > 1
    )
    assert report["versions"].keys() >= {"preempt", "python", "torch", "slurm"}
    assert report["settings"]["KillWait"] == "10 sec" and "--comment 'a b'" in report["settings"]["sbatch"]
    assert not any(scratch.iterdir()) and not (sandbox.folder / "real").exists()
    assert not (sandbox.folder / "preempt-runs").exists()
    assert other.state == "PENDING"
    other.cancel()


def test_ctrl_c_removes_its_jobs_and_files(slurm, sandbox):
    other = slurm.sbatch("true\n", options=["--hold"])
    process = start(slurm, sandbox, "--", "--exclusive", "--nodes=4")  # So that two of them wait.
    wait_for(lambda: "is running" in process.output, lambda: process.output)
    process.signal(signal.SIGINT)
    assert process.wait() == 130, process.output
    assert [row.State for row in sorted(slurm.rows())] == ["PENDING", *["CANCELLED"] * 3]
    assert not list(sandbox.folder.glob(".preempt-*"))
    other.cancel()


def test_jobs_that_never_start_are_no_pass_and_no_failure(slurm, sandbox):
    process = start(slurm, sandbox, "--timeout", 1, "--", "--hold")
    assert process.wait() == 3, process.output
    assert re.search(
        r"kill +unfinished +after 1 s job 2 was pending \(JobHeld", (sandbox.folder / "report").read_text()
    )


@pytest.mark.slurm(extra_conf=["PartitionName=secret Nodes=n[3-4] Hidden=YES"])
def test_an_ordinary_user_finds_jobs_and_nodes_in_a_hidden_partition(slurm, sandbox):
    def as_a_user(folder):
        os.chdir(folder)
        if os.getuid() == 0:  # Slurm hides nothing from root.
            os.setuid(65534)
        chosen = sbatch_options.choose("secret", ["--hold"], {})
        assert "--nodes=2" in chosen.options
        with jobs.SelftestJobs(folder, chosen.options, os.environ) as submitted:
            submitted.submit("one", folder / "job.sh")
            submitted.refresh()
            assert submitted.by_name["one"].state == "PENDING"

    slurm.home.chmod(0o755)
    (slurm.home / "job.sh").write_text("#!/bin/sh\n")
    process = sandbox.start(sys.executable, *calling(as_a_user, slurm.home), env=slurm.env)
    assert process.wait() == 0, process.output
    assert [row.State for row in slurm.rows("--all")] == ["CANCELLED"]


def test_a_folder_that_the_nodes_lack_fails(slurm, sandbox):
    wrapper = slurm.home / "submit-bin/sbatch"
    # Newer Slurms make a folder that is only missing.
    elsewhere = '"${@/--output=*/--output=/dev/null/such}"'
    wrapper.write_text(wrapper.read_text().replace('"$@"', elsewhere).replace("/sh", "/bash"))
    process = start(slurm, sandbox, "--json")
    assert process.wait() == 1, process.output
    report, results = report_of(sandbox)
    assert results["shared folder"] == results["warning"] == results["cancel"] == "failed"
    assert "Set --scratch" in report["checks"][3]["detail"]


def test_bad_input_submits_nothing(slurm, sandbox):
    for words, complaint in {
        ("-p", "mian"): "there is no partition 'mian'. Choose from main, nograce",
        ("--", "--array=1-9"): "cannot take --array=1-9: it submits single jobs",
        ("--", "job.sbatch"): "'job.sbatch' is not an option",
        ("--", "--constraint=none-such"): "sbatch refused the job",
        ("--local", "-p", "main"): "--partition is for sbatch, but --local was given",
        ("--scratch", "none/such"): "no scratch folder can be made in none/such",
    }.items():
        process = start(slurm, sandbox, *words)
        assert process.wait() == 2 and complaint in process.output, process.output
    process = start(slurm, sandbox, "--dry-run")
    assert process.wait() == 0 and "--nodes=2 --ntasks-per-node=1 --mem=3072M --time=10" in process.output
    assert slurm.rows() == [] and not list(sandbox.folder.glob(".preempt-*"))


@pytest.mark.parametrize(
    ("nodes", "given", "options"),
    [
        (
            "a|gpu:a100:4(S:0-1)|9000|1-infinite\nb|gpu:4|9000|1-8",
            "",
            "--nodes=2 --ntasks-per-node=1 --gres=gpu:1 --mem=3072M",
        ),
        (
            "a|gpu:a100:4(S:0-1)|9000|1\nb|gpu:4|9000|1",
            "",
            "--nodes=1 --ntasks-per-node=2 --gres=gpu:2 --mem=6144M",
        ),
        ("a|gpu:1,shard:8|1|1-2\nb|(null)|9000|1-2", "", "--nodes=1 --ntasks-per-node=1 --gres=gpu:1"),
        ("a|(null)|1|1-infinite", "", "--nodes=1 --ntasks-per-node=2"),
        ("a|gpu:8|1|1-9\nb|gpu:8|1|1-9", "-N1 --ntasks-per-node 4", "--gres=gpu:4"),
        ("a|gpu:8|9000|1-9\nb|gpu:8|9000|1-9", "-n 2 -G 2 --mem-per-gpu=9G", ""),
    ],
)
def test_the_jobs_fit_the_partition(monkeypatch, nodes, given, options):
    monkeypatch.setattr(sbatch_options, "run_command", lambda *_, **__: Reply(True, nodes, ""))
    monkeypatch.setattr(cluster, "ask", lambda *_: cluster.ClusterInfo())
    chosen = sbatch_options.choose(None, given.split(), {})
    assert chosen.options == [*options.split(), "--time=10", *given.split(), "--requeue"]
    assert chosen.wants_gpus == ("gpu" in nodes)


@pytest.mark.soak
def test_with_no_slurm_it_runs_here_and_its_checks_can_fail(cli, sandbox):
    output = cli.run("selftest", "--size", 4, "--keep", env={"CUDA_VISIBLE_DEVICES": ""})
    assert output.startswith("Nothing is submitted, since") and output.endswith("Nothing failed.\n")
    assert re.search(
        r"warning +passed +SIGUSR2 to rank 1 at step 15; resumed at 1[56]; all 40 steps are", output
    )
    assert re.search(r"kill +passed +SIGKILL to rank 1 at step 25; resumed at [12]\d", output)
    assert re.search(r"cancel +skipped", output) and re.search(r"save rate +measured +[\d.]+ \w+/s", output)
    (scratch,) = sandbox.folder.glob(".preempt-selftest-*")

    def judge(spoil):
        reference, run = SelftestRun(scratch / "undisturbed"), SelftestRun(scratch / "warning")
        spoil(run)
        check = checks.stop_and_resume("warning", reference, run)
        return f"{check.result}: {check.detail}"

    def drift(run):
        row = next(event for event in run.trace if event["event"] == "step" and event["step"] == 30)
        row["parts"][0]["values"]["model['0.weight']"] = "#0"

    assert re.match(r"failed: .*model\['0.weight'\] differs at step 30, after the stop", judge(drift))
    assert re.match("failed: .*did not come back", judge(lambda run: run.attempts.pop()))
    assert re.match("failed: .*did not resume", judge(lambda run: setattr(run.attempts[1], "first_step", 0)))
    assert re.match("failed: .*no checkpoint", judge(lambda run: setattr(run.attempts[0], "saved_step", 10)))
    assert re.match("failed: .*did not finish", judge(lambda run: run.trace.pop()))
    assert re.match("skipped: .*other hardware", judge(lambda run: run.ranks[-1].update(device="another")))
    saved = SelftestRun(scratch / "save")
    assert checks.cancel(saved, "CANCELLED", was_sent=True).result == "failed"
    assert checks.gpus([saved], wanted=True).result == "failed"
    shutil.rmtree(scratch)


def test_the_ranks_meet_at_a_free_port_that_the_kernel_gives_to_nobody_else(monkeypatch):
    first_of_the_kernel = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    with socket.socket() as taken:
        taken.bind(("", port := free_port.find()))
        assert port < first_of_the_kernel
        monkeypatch.setattr(free_port, "_PORTS", range(port, port + 1))
        with pytest.raises(OSError, match="no port"):
            free_port.find()
