"""A real, private Slurm on loopback: one controller and the four nodes n1 to n4.

A job in the partition `high` preempts jobs in the others:

    main     requeued by Slurm after `grace_s` (the default partition)
    nograce  requeued at once: SIGTERM, then SIGKILL after `kill_wait_s`
    cancel   cancelled after `grace_s`

From Slurm 24.05, a job whose script exits in grace time is still preempted: `main` starts it once more, and
`cancel` records it as PREEMPTED. Until a fix in 26.05 that also befalls the last start of a job that has
requeued itself in grace. It all happens here too, but `Job.wait` and `Job.restarts` leave it out.
"""

import contextlib
import ctypes
import getpass
import ipaddress
import itertools
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from datetime import datetime
from pathlib import Path

import psutil

from tests.support.processes import ROOT, clean_env, free_port, wait_for

NODES = ("n1", "n2", "n3", "n4")
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "salloc", "srun", "squeue", "scontrol", "scancel")
_FINAL = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY"}
_Row = namedtuple("_Row", "JobArrayID State RestartCnt exit_code PreemptTime Reason NodeList Partition")

_CONF = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits for cred_expire, and 5 is the least that Slurm takes.
AuthInfo=socket={home}/munge.sock,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/{proctrack}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1
MinJobAge=3600
MessageTimeout=30
ReturnToService=2
KillWait={kill_wait_s}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=4 RealMemory=16000
{nodes}
PartitionName=main Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE GraceTime={grace_s} Default=YES
PartitionName=nograce Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE
PartitionName=cancel Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime={grace_s}
PartitionName=high Nodes=ALL PriorityTier=10 PreemptMode=OFF
{extra}
"""


def which(program):
    return shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")


def _address():
    # Told not to listen everywhere, Slurm listens on the address of the host's name.
    return socket.gethostbyname(socket.gethostname())


def not_installed():
    """Which of Slurm's programs are missing, with the fix; None if all are there."""
    if missing := [program for program in _PROGRAMS if not which(program)]:
        return f"no {', '.join(missing)}: apt-get install slurmctld slurmd slurm-client munge"
    return None


def unavailable():
    """Why no cluster can start here, with the fix; None if one can."""
    if reason := not_installed():
        return reason
    with contextlib.suppress(OSError):
        if ipaddress.ip_address(_address()).is_loopback:
            return None
    return f"Slurm would not stay on loopback: put '127.0.0.1 {socket.gethostname()}' first in /etc/hosts"


class Cluster:
    """Runs a cluster for the length of a `with` block. Jobs are submitted from `folder`.

    Job ids start at 1, so give each cluster a folder of its own: an old slurm-1.out would pass for output.

    With `proctrack="linuxproc"` Slurm signals a task's every descendant. With "pgid" it signals the
    task's process group only, which spares children in a session of their own, such as torchrun's workers.
    """

    def __init__(self, folder, *, grace_s=15, kill_wait_s=10, proctrack="linuxproc", extra_conf=()):
        self.folder = Path(folder).resolve()
        self._settings = {"grace_s": grace_s, "kill_wait_s": kill_wait_s, "proctrack": proctrack}
        self._extra = "\n".join(extra_conf)
        self._scripts = itertools.count()

    def __enter__(self):
        if reason := self.unavailable():
            raise RuntimeError(reason)
        # Not under `folder` or TMPDIR: a socket's path holds 107 bytes at most.
        self.home = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self._write_conf()
        self._write_wrappers()
        self.env = clean_env(SLURM_CONF=self.home / "slurm.conf")
        self._path = self.env["PATH"]
        self.env["PATH"] = f"{self.home / 'submit-bin'}{os.pathsep}{self._path}"
        try:
            self._start()
            idle = ("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%N %T")
            self.poll(lambda: "n[1-4] idle\n" in self.run(*idle), lambda: self.logs, 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._keeper.terminate()
        self._keeper.wait(60)

    unavailable = staticmethod(unavailable)

    def _start(self):
        command = [sys.executable, "-m", "tests.support.slurm", str(self.home), str(os.getpid())]
        with (self.home / "daemons.log").open("w") as log:
            self._keeper = subprocess.Popen(
                command, cwd=ROOT, env=self.env, stdout=log, stderr=log, start_new_session=True
            )
        wait_for((self.home / "started").exists, lambda: f"the daemons:\n{self.logs}", 60)

    def _addresses(self):
        """Where the controller and the nodes listen, as values for the configuration."""
        host, address = socket.gethostname().split(".")[0], _address()
        nodes = "\n".join(
            f"NodeName={node} NodeHostname={host} NodeAddr={address} Port={free_port()}" for node in NODES
        )
        return {"host": host, "address": address, "port": free_port(), "nodes": nodes}

    def _write_conf(self):
        values = {"home": self.home, "user": getpass.getuser(), "extra": self._extra}
        (self.home / "slurm.conf").write_text(_CONF.format(**values, **self._addresses(), **self._settings))

    def _write_wrappers(self):
        """Jobs find a logging `squeue` and `scontrol` first, also when submitit or `salloc` starts them."""
        log = f'echo "${{0##*/}} $*" >>{self.home}/calls'
        snippet = self.home / "hook"
        # If the snippet cancels the job, its SIGTERM must not keep the requeue from being tried.
        hook = f'[ "$1" = requeue ] && [ -e {snippet} ] && trap "" TERM && sh {snippet} "$@" >&2'
        prefix = f'export PATH="{self.home}/job-bin:$PATH"'
        wrappers = {"job-bin/squeue": log, "job-bin/scontrol": f"{log}\n{hook}"}
        for name, body in (wrappers | {"submit-bin/sbatch": prefix, "submit-bin/salloc": prefix}).items():
            path = self.home / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(f'#!/bin/sh\n{body}\nexec {shlex.quote(which(path.name))} "$@"\n')
            path.chmod(0o755)
        (self.home / "calls").touch()

    @property
    def logs(self):
        """The end of what the daemons wrote."""
        return "\n".join((self.home / "daemons.log").read_text(errors="replace").splitlines()[-40:])

    @property
    def controller(self):
        """This cluster's slurmctld, which `suspend` and `resume` can pause."""
        return psutil.Process(int((self.home / "slurmctld.pid").read_text()))

    def run(self, *command, env=None, check=True, timeout=60):
        """Run a command outside any job, and return its standard output."""
        done = subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=self.env | {name: str(value) for name, value in (env or {}).items()},
            timeout=timeout,
        )
        assert not (check and done.returncode), f"{command} exited {done.returncode}:\n{done.stderr}"
        return done.stdout

    def sbatch(self, script, *script_args, options=(), env=None):
        """Submit a script: a path, or its text. A PATH in `env` replaces the job's, wrappers and all.

        As on any cluster, a restart empties the output unless `--open-mode=append` is given.
        """
        if isinstance(script, str) and "\n" in script:
            text, script = script, self.folder / f"job-{next(self._scripts)}.sbatch"
            script.write_text(text if text.startswith("#!") else f"#!/bin/bash\n{text}")
        env = {"PATH": f"{self.home / 'job-bin'}{os.pathsep}{self._path}", **(env or {})}
        return self.job(self.run(which("sbatch"), "--parsable", *options, script, *script_args, env=env))

    def job(self, job_id):
        """A job by its id: `12`, the array task `"12_3"`, or the component `"12+1"`."""
        return Job(self, str(job_id).strip())

    def calls(self):
        """The `squeue` and `scontrol` command lines that jobs ran, oldest first."""
        return (self.home / "calls").read_text().splitlines()

    def requeues(self):
        return [call for call in self.calls() if call.startswith("scontrol requeue")]

    def before_requeue(self, snippet):
        """Run shell code inside the job, just before each `scontrol requeue` of its own goes through."""
        (self.home / "hook").write_text(snippet)

    def logged(self, message):
        """When the controller has logged a message that matches this pattern, oldest first."""
        found = re.findall(rf"^\[(\S+)\] {message}", (self.home / "slurmctld.log").read_text(), re.MULTILINE)
        return [datetime.fromisoformat(stamp).timestamp() for stamp in found]

    def extra_starts(self, job=r"\d+"):
        """When Slurm has requeued a job of its own accord, as its script exited."""
        return self.logged(rf"_job_complete: requeue JobId={job}\b")

    def take_nodes(self, nodes):
        """Submit a short job in `high` that needs all of these nodes."""
        count = len(set(self.run("scontrol", "show", "hostnames", nodes).split()))
        options = ["-p", "high", "--exclusive", "-w", nodes, "-N", count, "-o", os.devnull, "-D", "/"]
        self.run("sbatch", *options, "--wrap", "true")

    def rows(self, *options):
        columns = ",".join(f"{name}:|" for name in _Row._fields)
        lines = self.run("squeue", "-h", "-r", "-t", "all", "-O", columns, *options).splitlines()
        return [_Row(*line.split("|")[:-1]) for line in lines]

    def unfinished(self):
        """The ids of the jobs that have not ended, those that `Job.preempt` submits aside."""
        return [row.JobArrayID for row in self.rows() if row.State not in _FINAL and row.Partition != "high"]

    def poll(self, condition, what, timeout):
        """`wait_for`, at a pace that suits a condition which starts a process."""
        return wait_for(lambda: condition() or time.sleep(0.25), what, timeout)


class Job:
    """One job. A whole array or heterogeneous job has ended when all its parts have."""

    def __init__(self, cluster, job_id):
        self.cluster, self.id = cluster, job_id
        self._held_since = {}
        self._outputs = []

    def _rows(self):
        rows = self.cluster.rows("-j", self.id)
        assert rows, f"Slurm knows no job {self.id}"
        return rows

    def _row(self, rows=None):
        """The part that speaks for the job: one still going, else one that failed, else the first."""
        return min(rows or self._rows(), key=lambda row: (row.State in _FINAL, row.State == "COMPLETED", row))

    @property
    def state(self):
        return self._row().State

    @property
    def restarts(self):
        return max(map(self._restarts, self._rows()))

    def _restarts(self, row):
        return int(row.RestartCnt) - len(self.cluster.extra_starts(re.escape(row.JobArrayID)))

    def _end(self, row):
        """The final state, or None."""
        logged, job = self.cluster.logged, rf"_job_complete: JobId={re.escape(row.JobArrayID)}(?:\(\d+\))?"
        if row.State == "PREEMPTED" and logged(f"{job} done"):  # Such a row has no exit code.
            is_success = logged(rf"{job} WEXITSTATUS 0\b")[-1:] == logged(f"{job} W")[-1:]
            return "COMPLETED" if is_success else "FAILED"
        return row.State if row.State in _FINAL else None

    @property
    def exit_code(self):
        """That of the batch script: negative for a signal."""
        return _exit_code(self._row())

    @property
    def output(self):
        """slurm-<id>.out, or the file that `--output` names."""
        if not self._outputs or not all(map(Path.is_file, self._outputs)):  # Else every part has started.
            shown = self.cluster.run("scontrol", "show", "job", self.id)
            self._outputs = sorted(set(map(Path, re.findall(r"^ +StdOut=(.+)$", shown, re.MULTILINE))))
        return "".join(path.read_text(errors="replace") for path in self._outputs if path.is_file())

    def _wait(self, condition, what, timeout):
        """`condition` gets the job's rows, so that one look costs one `squeue`."""

        def look():
            if not (value := condition(rows := self._rows())):
                self._hurry(rows)
            return value

        def report():
            return f"{what}; job {self.id} is {self.state} and wrote:\n{self.output}"

        return self.cluster.poll(look, report, timeout)

    def _hurry(self, rows=None):
        """Cut a requeued job's six seconds of waiting to one, which nodes need to tell the runs apart."""
        for row in rows or self._rows():
            if (row.State, row.Reason) == ("PENDING", "BeginTime") and row.RestartCnt != "0":
                since = self._held_since.setdefault((row.JobArrayID, row.RestartCnt), time.monotonic())
                if time.monotonic() - since > 1.1:
                    self.cluster.run(
                        "scontrol", "update", f"JobId={row.JobArrayID}", "StartTime=now", check=False
                    )

    def look(self):
        """The final state or None, and the restart count: for a caller that has a loop of its own."""
        self._hurry(rows := self._rows())
        row = self._row(rows)
        return self._end(row), self._restarts(row)

    def wait(self, timeout=180):
        """Wait for a final state, across requeues, and return it."""
        return self._wait(lambda rows: self._end(self._row(rows)), "the end", timeout)

    def wait_for_state(self, state, timeout=120):
        self._wait(lambda rows: self._row(rows).State == state, state, timeout)

    def wait_for_output(self, text, count=1, timeout=120):
        self._wait(lambda _: self.output.count(text) >= count, f"{count} of {text!r}", timeout)

    def signal(self, name, batch=False):
        """Signal the job's steps, as `--signal` does, or with `batch` its shell alone, as `B:` does."""
        self.cluster.run("scancel", f"--signal={name}", *["--batch"] * batch, self.id)

    def cancel(self):
        self.cluster.run("scancel", self.id)

    def preempt(self, timeout=60):
        """Take the job's nodes with a short job in `high`, and return once Slurm has begun to preempt.

        Other jobs on those nodes go too: submit array tasks with `--exclusive` to keep them apart.
        """
        self.wait_for_state("RUNNING", timeout)
        before = self._rows()
        self.cluster.take_nodes(",".join(row.NodeList for row in before if row.NodeList))
        self._wait(lambda rows: rows != before, "the preemption", timeout)

    def set_time_left(self, seconds):
        """Move the end of a running job, either way."""
        self.wait_for_state("RUNNING")
        self.cluster.run("scontrol", "update", f"JobId={self.id}", f"EndTime=now+{round(seconds)}")

    def expire(self):
        """Let the time limit pass. Slurm looks at limits, and `--signal`, every 30 s from its own start."""
        self.set_time_left(1)


def _exit_code(row):
    code, colon, signum = row.exit_code.partition(":")  # Older versions print the wait status.
    return (-int(signum) or int(code)) if colon else os.waitstatus_to_exitcode(int(code))


def _keep(home, parent):
    """Run the daemons until SIGTERM or the parent's death, then end all that descends from them.

    A parent-death signal on each daemon would not do: slurmstepd detaches, and its job would run on.
    """
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    try:
        _start_daemons(home)
        while not stop and os.getppid() == parent:
            reap()
            time.sleep(0.05)
    finally:
        while family := psutil.Process().children(recursive=True):
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)
            reap()
    shutil.rmtree(home)


def reap():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def prepare_munge(home):
    """Write a new key, and return the arguments with which munged keeps all its files in `home`."""
    (home / "munge.key").touch(mode=0o600)
    (home / "munge.key").write_bytes(os.urandom(128))
    files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
    return ["--foreground", "--force", *(f"--{name}={home}/munge.{end}" for name, end in files.items())]


def _start_daemons(home):
    def start(program, *args):
        subprocess.Popen([which(program), *args], stdin=subprocess.DEVNULL, cwd=home)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex((_address(), port)) == 0

    port = int(re.search(r"SlurmctldPort=(\d+)", (home / "slurm.conf").read_text())[1])
    start("munged", *prepare_munge(home))
    wait_for((home / "munge.sock").exists, "munged", 30)
    start("slurmctld", "-D", "-c")
    # A node or client that finds no controller sleeps for a second or more before it tries again.
    wait_for(listening, "slurmctld", 30)
    for node in NODES:
        (home / node).mkdir()
        start("slurmd", "-D", "-N", node)
    (home / "started").touch()


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), int(sys.argv[2]))
