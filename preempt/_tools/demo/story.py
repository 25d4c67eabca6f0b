"""Drills the demo's script, and turns the trace into lines to read."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from preempt._tools.demo.corpus import SOURCE as SOURCE
from preempt._tools.drill.drill import UNDISTURBED, Options, drill
from preempt._tools.drill.orders import PlannedStop
from preempt._tools.drill.reach import Reach
from preempt._tools.drill.report import DrillReport
from preempt._tools.drill.trace import Event, by_name

STEPS = 120
_EVERY = 20
_FOREIGN = ("PREEMPT_", "_PREEMPT_", "SLURM_", "TORCHELASTIC_", "RANK", "LOCAL_RANK")


@dataclasses.dataclass(frozen=True)
class Line:
    text: str
    style: str = ""
    loss: float | None = None


def own_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Without the user's options, and without what a surrounding job or launcher has set."""
    return {name: value for name, value in env.items() if not name.startswith(_FOREIGN) or "_CONF" in name}


def play(seed: int, watch: Callable[[str, Event], None]) -> DrillReport:
    env = own_environment(os.environ)
    with tempfile.TemporaryDirectory(prefix="preempt-demo-") as folder:
        # TMPDIR, because torch leaves a cache folder there.
        env.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", TMPDIR=folder)
        command = [sys.executable, "-m", "preempt._tools.demo.train", folder, str(STEPS)]
        # Our own script writes only to `folder`, so the demo also runs where files cannot be protected.
        options = Options(
            STEPS + 1, seed=seed, scratch=Path(folder), protects_files=False, place=_one_warning
        )
        return drill(command, options, watch, env)


def _one_warning(trainings: Mapping[str, Reach], _count: int, seed: int) -> tuple[PlannedStop, ...]:
    step = random.Random(seed).randrange(STEPS // 4, STEPS * 2 // 3)
    return tuple(PlannedStop("warning", training, step, rank=1) for training in trainings)


class Story:
    def __init__(self) -> None:
        self.weights: dict[str, str] = {}
        """A digest of each run's final weights."""
        self._losses: dict[str, dict[int, float]] = {}
        self._step = 0
        self._stopping = False

    def facts(self) -> dict[str, Any]:
        losses = {run: [found[step] for step in sorted(found)] for run, found in self._losses.items()}
        return {"data": SOURCE, "weights": self.weights, "losses": losses}

    def hear(self, run: str, event: Event) -> list[Line]:
        kind, name = event["event"], "undisturbed" if run == UNDISTURBED else "resumed"
        if kind == "launch":
            title = "Restarted" if event["restart"] else "Undisturbed" if run == UNDISTURBED else "Again"
            return [Line(""), Line(title, "bold")]
        if kind == "fired":
            self._stopping = True
            sent = f"{event['signal']}, Slurm's warning, reaches rank {event['rank']} alone"
            return [Line(f"  step {event['step']:3}  {sent}", "bold yellow")]
        if kind == "exit" and self._stopping:
            self._stopping = False
            ended = f'both ranks stop and save; exit code {event["code"]}, for "run me again"'
            return (
                [Line(f"  step {self._step:3}  {ended}", "yellow")] if event["code"] == os.EX_TEMPFAIL else []
            )
        if kind not in ("step", "final") or event["rank"]:
            return []
        parts, self._step = by_name(event["parts"]), event["step"]
        if kind == "final":
            model = json.dumps(parts["tracked", "model"]["values"])
            self.weights[name] = hashlib.sha256(model.encode()).hexdigest()[:32]
            return []
        loss = float(parts["tracked", "log"]["values"]["log['loss']"])
        losses = self._losses.setdefault(name, {})
        losses[self._step] = loss
        lines = []
        if "before" in event and self._step > 1:
            lines.append(Line(f"  step {self._step - 1:3}  resumed from the checkpoint", "yellow"))
        if self._step == 1 or self._step % _EVERY == 0:
            mean = statistics.fmean(each for step, each in losses.items() if step > self._step - _EVERY)
            lines.append(Line(f"  step {self._step:3}  loss {mean:.6f}", loss=mean))
        return lines
