"""Does to a job what its ranks ask for, from outside, as a cluster would, and notes it for the oracle.

A rank waits for the answer, so a hit lands at the phase that was planned for it.
"""

import contextlib
import dataclasses
import json
import os
import re
import select
import signal
import socket
import time

import psutil

from benchmarks.chaos.wire import MOST_BYTES
from tests.support.processes import shared_folder

PAUSE_S = 12
"""Longer than the time for which `preempt` waits for any one answer of Slurm's."""
TIME_LIMIT = "60"


@dataclasses.dataclass
class Hit:
    name: str
    phase: str
    ranks: list[int]
    to: str
    step: int
    """The last step that the training had begun."""

    def __repr__(self):
        return f"{self.name} to {self.to} {self.ranks} in {self.phase}, step {self.step}"


@dataclasses.dataclass
class Attempt:
    saved_before: int
    """The step of the newest checkpoint."""
    strikes: list[dict]
    """What was planned for it."""
    hits: list[Hit] = dataclasses.field(default_factory=list)
    ranks: dict[int, psutil.Process] = dataclasses.field(default_factory=dict)
    tasks: dict[int, psutil.Process] = dataclasses.field(default_factory=dict)
    """What a scheduler would signal for each rank: its supervisor, or else the rank itself."""
    saved_after: int | None = None
    ended: str | None = None

    @property
    def names(self):
        return {hit.name for hit in self.hits}


def saved_step(run_dir):
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in run_dir.glob("step-*"))
    return max((int(match[1]) for match in found if match), default=0)


class Injector:
    """Serves only within `serve`, so nothing is hit while the oracle looks."""

    def __init__(self, plan, run_dir, disk):
        self._plan, self._run_dir, self._disk = plan, run_dir, disk
        self.attempts = []
        self._first = 0
        self.launcher_pid = self.job = None
        """The trial sets one of them for each submission."""
        self.address = shared_folder() / f"injector-{os.getpid()}-{id(self):x}.sock"
        self._timers = {}
        self._limit_was_cut = False

    def __enter__(self):
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(self.address))
        self._listener.listen()
        return self

    def __exit__(self, *_):
        self._listener.close()
        self.address.unlink()

    @property
    def controller_is_paused(self):
        return self._resume_controller in self._timers

    def begin_a_submission(self):
        self._first = len(self.attempts)
        self.attempt(self._first)

    def attempt(self, number):
        """That attempt, which is taken to begin now if it is new."""
        while len(self.attempts) <= number:
            self.heal()
            if self.attempts:
                self.attempts[-1].saved_after = saved_step(self._run_dir)
            planned = self._plan["attempts"][len(self.attempts) :]
            self.attempts.append(Attempt(saved_step(self._run_dir), planned[0] if planned else []))
        return self.attempts[number]

    def heal(self):
        """End whatever trouble lasts."""
        for undo in list(self._timers):
            del self._timers[undo]
            undo()
        if self._disk:
            self._disk.heal()
        if self._limit_was_cut:
            self._limit_was_cut = False
            self.job.cluster.run(
                "scontrol", "update", f"JobId={self.job.id}", f"TimeLimit={TIME_LIMIT}", check=False
            )

    def serve(self, seconds):
        deadline = time.monotonic() + seconds
        while select.select([self._listener], [], [], max(0, deadline - time.monotonic()))[0]:
            with self._listener.accept()[0] as connection:
                connection.settimeout(1)
                try:
                    request = json.loads(connection.recv(MOST_BYTES))
                except (OSError, ValueError):  # An earlier hit has killed or frozen the rank.
                    continue
                answer = json.dumps(self._answer(request)).encode()
                with contextlib.suppress(OSError):  # This hit has killed it.
                    connection.send(answer)
        for undo in [undo for undo, due in self._timers.items() if due < time.monotonic()]:
            del self._timers[undo]
            undo()

    def _answer(self, request):
        if self.job and self.job.cluster.extra_starts(self.job.id):  # No attempt of the plan's.
            return {"attempt": None, "strikes": []}
        return self._obey(request)

    def _number(self, request):
        """Which attempt a rank belongs to that has just begun."""
        if self._plan["launch"] == "preempt run --restart":  # It has one rank, which calls once each time.
            return len(self.attempts) if self.attempts[-1].ranks else len(self.attempts) - 1
        return self._first + request["restarts"]

    def _obey(self, request):
        number, rank = request["attempt"] if "hit" in request else self._number(request), request["rank"]
        attempt = self.attempt(number)
        if attempt.ended or attempt is not self.attempts[-1]:
            return {"attempt": number, "strikes": []}
        if "hit" in request:
            self._hit(attempt, rank, request)
        else:
            task = request["slurm_task"] if self._plan["launch"] == "srun preempt run" else self.launcher_pid
            with contextlib.suppress(psutil.Error):
                attempt.tasks[rank] = psutil.Process(int(task or request["pid"]))
                attempt.ranks[rank] = psutil.Process(request["pid"])
        return {"attempt": number, "strikes": attempt.strikes}

    def _hit(self, attempt, rank, request):
        plan = request["hit"]
        hit = Hit(
            plan["name"], request["phase"], plan["ranks"], plan["to"], attempt.saved_before + request["steps"]
        )
        attempt.hits.append(hit)
        match hit.name:
            case "ECC":
                pass  # The rank raises it.
            case "ESTALE" | "EIO":
                # The kernel itself tries once more after ESTALE.
                times = 1 + (hit.name == "ESTALE")
                self._disk.fail(hit.name, operation="open", path=f"/data-{rank}$", times=times)
            case "full disk":
                self._disk.fill()
            case "stall":
                self._disk.stall()
            case "short stall":
                self._disk.stall()
                self._timers[self._disk.heal] = time.monotonic() + 2
            case "pause":
                self.job.cluster.controller.suspend()
                self._timers[self._resume_controller] = time.monotonic() + PAUSE_S
            case "scancel":
                self.job.cancel()
            case "preemption":
                self._preempt()
            case "near the limit":
                self._limit_was_cut = True
                self.job.set_time_left(15)
            case "time limit":
                self._limit_was_cut = True
                self.job.expire()
                self.job.cluster.poll(lambda: self.job.state != "RUNNING", "the time limit", 90)
            case _:
                self._signal(attempt, hit)

    def _resume_controller(self):
        self.job.cluster.controller.resume()

    def _preempt(self):
        """Unlike `Job.preempt`, this takes a job that an earlier hit is ending already."""
        cluster = self.job.cluster

        def untouched():
            (row,) = cluster.rows("-j", self.job.id)
            return row.State == "RUNNING" and row.PreemptTime == "N/A" and row

        if row := untouched():
            cluster.take_nodes(row.NodeList)
            cluster.poll(lambda: not untouched(), "the preemption", 60)
            time.sleep(0.3)  # The controller sends its signals from another thread.

    def _signal(self, attempt, hit):
        known = attempt.ranks if hit.to == "rank" else attempt.tasks
        targets = list(dict.fromkeys(known[rank] for rank in hit.ranks if rank in known))
        if hit.to == "tree":
            for task in list(targets):
                with contextlib.suppress(psutil.Error):
                    targets[:0] = task.children(recursive=True)
        for process in targets:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.Signals[f"SIG{hit.name}"])
