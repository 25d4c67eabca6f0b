"""Runs a drill of the demo's script with one stop, and turns its events into lines for the user."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preempt._tools.demo import corpus
from preempt._tools.drill.coverage import TrainingCoverage
from preempt._tools.drill.drill import UNDISTURBED, DrillOptions, drill
from preempt._tools.drill.instructions import PlannedStop
from preempt._tools.drill.report import DrillReport
from preempt._tools.drill.runner import EventCallback
from preempt._tools.drill.trace import Event, by_name

STEPS = 120
_PRINT_EVERY_STEPS = 20
_INHERITED_PREFIXES = ("PREEMPT_", "_PREEMPT_", "SLURM_", "TORCHELASTIC_", "RANK", "LOCAL_RANK")


def clean_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without the user's options for preempt, and without those of a surrounding job.

    Variables such as SLURM_CONF stay, because Slurm's commands need them to find the cluster.
    """
    cleaned = {}
    for name, value in env.items():
        if "_CONF" in name or not name.startswith(_INHERITED_PREFIXES):
            cleaned[name] = value
    return cleaned


def run_demo(seed: int, on_event: EventCallback) -> DrillReport:
    """Drill the demo's script in a temporary folder. The seed picks the step of the stop."""
    env = clean_environment(os.environ)
    with tempfile.TemporaryDirectory(prefix="preempt-demo-") as folder:
        # torch leaves a cache folder in TMPDIR, so that is moved to our folder as well.
        env.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", TMPDIR=folder)
        command = [sys.executable, "-m", "preempt._tools.demo.train", folder, str(STEPS)]
        options = DrillOptions(
            steps=STEPS + 1,  # The limit is beyond the last step, so that the training finishes by itself.
            seed=seed,
            scratch=Path(folder),
            # Our script writes only to `folder`. So the demo also runs where files cannot be protected.
            protects_files=False,
            place_stops=_place_one_warning,
        )
        return drill(command, options, on_event, env)


def _place_one_warning(
    trainings: Mapping[str, TrainingCoverage], _count: int, seed: int
) -> tuple[PlannedStop, ...]:
    """Plan one warning signal for rank 1, somewhere in the middle of the training."""
    step = random.Random(seed).randrange(STEPS // 4, STEPS * 2 // 3)
    return tuple(PlannedStop("warning", training, step, rank=1) for training in trainings)


@dataclasses.dataclass(frozen=True)
class OutputLine:
    """One line of the demo's output."""

    text: str
    style: str = ""
    loss: float | None = None
    """The loss that the line shows, if it shows one. It is also drawn as a bar."""


class Narrator:
    """Describes the drill's events in words, and collects each run's losses and final weights."""

    def __init__(self) -> None:
        self.weights: dict[str, str] = {}
        """A hash of the final weights of the runs "undisturbed" and "resumed"."""
        self._losses: dict[str, dict[int, float]] = {}
        """The loss at each step of those two runs."""
        self._step = 0
        """The latest step of rank 0."""
        self._is_stopping = False

    def facts(self) -> dict[str, Any]:
        """Return what `--json` adds to the drill's report."""
        losses = {}
        for label, by_step in self._losses.items():
            losses[label] = [by_step[step] for step in sorted(by_step)]
        return {"data": corpus.SOURCE, "weights": self.weights, "losses": losses}

    def lines_for(self, run_name: str, event: Event) -> list[OutputLine]:
        """Take in the drill's next event, and return the lines to print for it. Most events have none."""
        kind = event["event"]
        if kind == "launch":
            return [OutputLine(""), OutputLine(_title(run_name, event), "bold")]
        if kind == "fired":
            self._is_stopping = True
            sent = f"{event['signal']}, Slurm's warning, reaches rank {event['rank']} alone"
            return [OutputLine(f"  step {event['step']:3}  {sent}", "bold yellow")]
        if kind == "exit" and self._is_stopping:
            self._is_stopping = False
            return self._lines_for_exit(event["code"])
        if kind not in ("step", "final") or event["rank"] != 0:
            return []

        self._step = event["step"]
        label = "undisturbed" if run_name == UNDISTURBED else "resumed"
        if kind == "final":
            model = json.dumps(_tracked_values(event, "model"))
            self.weights[label] = hashlib.sha256(model.encode()).hexdigest()[:32]
            return []
        return self._lines_for_step(label, event)

    def _lines_for_exit(self, code: int | None) -> list[OutputLine]:
        """Return the line for a stop. There is none if the script did not exit as a stopped one should."""
        if code != os.EX_TEMPFAIL:
            return []
        ended = f'both ranks stop and save; exit code {code}, for "run me again"'
        return [OutputLine(f"  step {self._step:3}  {ended}", "yellow")]

    def _lines_for_step(self, label: str, event: Event) -> list[OutputLine]:
        """Note the loss of a step. Return a line after a resume, and the mean loss every few steps."""
        step = self._step
        losses = self._losses.setdefault(label, {})
        losses[step] = float(_tracked_values(event, "log")["log['loss']"])
        lines = []
        is_first_of_attempt = "before" in event
        if is_first_of_attempt and step > 1:
            lines.append(OutputLine(f"  step {step - 1:3}  resumed from the checkpoint", "yellow"))
        if step == 1 or step % _PRINT_EVERY_STEPS == 0:
            recent = [loss for at, loss in losses.items() if at > step - _PRINT_EVERY_STEPS]
            mean = statistics.fmean(recent)
            lines.append(OutputLine(f"  step {step:3}  loss {mean:.6f}", loss=mean))
        return lines


def _title(run_name: str, launch: Event) -> str:
    """Return the heading for one start of the script."""
    if launch["restart"]:
        return "Restarted"
    if run_name == UNDISTURBED:
        return "Undisturbed"
    return "Again"


def _tracked_values(event: Event, name: str) -> dict[str, str]:
    """Return the digests of the object that the script has given to `resume()` under this name."""
    return by_name(event["parts"])["tracked", name]["values"]
