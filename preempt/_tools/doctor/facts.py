"""Sums up what the doctor has read or assumed, so that the user can see what its verdict rests on."""

from __future__ import annotations

from datetime import timedelta
from pathlib import Path

from preempt._tools.doctor.plan import JobPlan
from preempt._tools.doctor.source import ScriptText

_MAX_LAUNCH_LINES = 5
_LONGEST_LIMIT_S = 1e9
"""A time limit above this is as good as none, and `timedelta` may not be able to hold it."""


def describe(worst: JobPlan, plans: list[JobPlan], script: Path | None, text: ScriptText) -> dict[str, str]:
    """Return the facts by their labels. Where the launch lines differ, they are those of the `worst` one."""
    cluster = worst.cluster
    facts = {"cluster": cluster.name or "cannot be asked, so Slurm's defaults are assumed"}
    if cluster.partition:
        facts["cluster"] += f", partition {cluster.partition}"
    facts["tracker"] = f"proctrack/{cluster.proctrack}"
    if script:
        facts["script"] = str(script)
    else:
        facts["script"] = "none given; assuming " + " and ".join(text.text.splitlines()[1:])
    if worst.line:
        lines = [_describe_launch(plan) for plan in plans[:_MAX_LAUNCH_LINES]]
        if len(plans) > _MAX_LAUNCH_LINES:
            lines.append(f"and {len(plans) - _MAX_LAUNCH_LINES} more")
        facts["launch"] = "; ".join(lines)
    facts["signal"] = f"the guard waits for SIG{worst.config.signal} (mode={worst.config.mode})"
    if worst.limit_s < _LONGEST_LIMIT_S:
        facts["limit"] = str(timedelta(seconds=worst.limit_s))
    if worst.save:
        facts["save"] = f"{worst.save.seconds:.1f} s, the slowest recent save in {worst.save.run_dir}"
    else:
        facts["save"] = "not measured; use --run-dir to name a run that has saved"
    return facts


def _describe_launch(plan: JobPlan) -> str:
    """Return a text such as "line 4: srun > preempt run > python"."""
    launch = plan.launch
    layers = " > ".join(layer.program.text for layer in launch.layers)
    fact = f"line {plan.line}: {layers}"
    if launch.has_auto and not launch.code.has_guard:
        fact += " (--auto saves only if it uses a Trainer of Lightning or Hugging Face)"
    return fact
