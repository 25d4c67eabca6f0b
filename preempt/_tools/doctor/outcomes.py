"""Predicts what preemption, the time limit and scancel do to one launch line.

Preemption and scancel come as SIGTERM, so they depend on the process at which Slurm's signals arrive. The
time limit depends on what the warning signal does. The tables below hold what we know of each case. A case
that is in no table is unknown, which a prediction shows by None in place of True or False.
"""

from __future__ import annotations

from typing import NamedTuple

from preempt._tools.doctor.launch import LayerKind
from preempt._tools.doctor.plan import JobPlan, WarningEffect
from preempt._tools.doctor.report import EVENT_LABELS, Prediction


class _SignalResult(NamedTuple):
    """Whether a signal leads to a save if there is time for one, and a sentence that says why."""

    saves: bool | None
    text: str


_ON_SIGTERM: dict[LayerKind | None, _SignalResult] = {
    "supervisor": _SignalResult(True, "SIGTERM reaches `preempt run`, and the guard saves."),
    "python": _SignalResult(True, "SIGTERM reaches Python, and the guard saves."),
    "launcher": _SignalResult(True, "The launcher passes SIGTERM on, and the guard saves."),
    None: _SignalResult(
        False, "SIGTERM ends the batch shell, and Slurm then kills Python before it has saved."
    ),
}
_AT_THE_LIMIT: dict[WarningEffect, _SignalResult] = {
    "arrives": _SignalResult(True, "The warning arrives, and the guard saves."),
    "unheard": _SignalResult(True, "No warning stops the job, so the guard's own timer saves."),
    "kills": _SignalResult(False, "The warning kills the job before the guard has saved."),
    "unknown": _SignalResult(None, "It is not certain what the warning does."),
}
_COMES_BACK_TEXTS = {
    True: "The job comes back.",
    False: "The job does not come back.",
    None: "It is not certain that the job comes back.",
}


def predict(plan: JobPlan) -> dict[str, Prediction]:
    """Return a prediction for each of the three events."""
    return {
        "preemption": _on_preemption(plan),
        "time_limit": _at_time_limit(plan),
        "scancel": _prediction(plan, _on_sigterm(plan), plan.seconds_after_sigterm(), comes_back=False),
    }


def same_for_all_events(prediction: Prediction) -> dict[str, Prediction]:
    """Return the outcomes for a script about which we can say only one thing, whatever happens."""
    return dict.fromkeys(EVENT_LABELS, prediction)


def _on_sigterm(plan: JobPlan) -> _SignalResult:
    """Return whether a SIGTERM from Slurm leads to a save."""
    receiver = plan.launch.receiver
    if receiver is None and plan.cluster.proctrack == "linuxproc":
        # linuxproc loses track of a process whose parent has died, and that process may then finish a save.
        return _SignalResult(
            None, "SIGTERM ends the batch shell, and Python saves only if Slurm fails to kill it."
        )
    return _ON_SIGTERM.get(receiver, _SignalResult(None, "It is not certain that SIGTERM reaches Python."))


def _on_preemption(plan: JobPlan) -> Prediction:
    """Predict a preemption.

    If the partition has grace time, Slurm first sends SIGTERM to what srun has started, and lets the job
    run on. When that time is over, it ends the job and applies the partition's PreemptMode.
    """
    cluster = plan.cluster
    if not cluster.preempts:
        verb = "does not preempt"
        if cluster.preempt_mode == "SUSPEND":
            verb = "suspends jobs and resumes them"
        return Prediction(f"The partition {cluster.partition} {verb}, so nothing is lost.")
    # With `send_user_signal`, Slurm begins the grace time with the job's warning signal, if the job has one.
    grace_begins_with_warning = cluster.sends_user_signal and cluster.grace_s != 0
    gets_the_warning = grace_begins_with_warning and plan.signal_request is not None
    if gets_the_warning and plan.warning_effect != "arrives":
        return Prediction("This cluster sends the warning first, and it is not certain what that does.")

    saves, text = _on_sigterm(plan)
    if plan.grace_s:  # The job is still running during its grace time, and so must requeue itself.
        comes_back = _comes_back_after_a_stop(plan, saves)
    elif plan.can_be_requeued and cluster.preempt_mode == "REQUEUE":
        comes_back = True
    elif plan.can_be_requeued and cluster.preempt_mode is None:
        comes_back = None
        text += " Slurm requeues the job, unless this cluster cancels preempted jobs."
    else:
        comes_back = _has_a_next_job(plan)

    if cluster.grace_s is None:
        text += " We assume that the cluster gives no grace time before SIGTERM."
    elif cluster.grace_s and not plan.grace_s:
        text += (
            f" The {cluster.grace_s} s of grace time pass unnoticed, as Slurm tells only what srun starts."
        )
    return _prediction(plan, _SignalResult(saves, text), plan.seconds_after_sigterm(plan.grace_s), comes_back)


def _at_time_limit(plan: JobPlan) -> Prediction:
    """Predict the end of the time limit. Either the warning or the guard's own timer must stop the job."""
    if plan.has_no_limit:
        return Prediction("The job has no time limit.")
    effect = plan.warning_effect
    request = plan.signal_request
    warning_lead_s = request.lead_s if request else 0
    if effect == "kills":
        # The guard's timer comes `lead_s` before the limit, or earlier once the guard has measured a save.
        timer_may_be_first = warning_lead_s < plan.config.lead_s or plan.save is not None
        # Only cgroup is sure to find and kill a Python whose parent has died.
        python_may_survive = plan.cluster.proctrack != "cgroup"
        if timer_may_be_first or python_may_survive:
            return Prediction(
                "The warning kills the job, unless the guard's own timer has stopped it before."
            )
    result = _AT_THE_LIMIT[effect]
    seconds = plan.recommended_lead_s  # This is about the time that the guard's own timer leaves.
    if effect == "arrives":
        seconds = warning_lead_s
    comes_back = _comes_back_after_a_stop(plan, result.saves)
    return _prediction(plan, result, seconds, comes_back)


def _comes_back_after_a_stop(plan: JobPlan, saves: bool | None) -> bool | None:
    """Return whether the job comes back if it ends by itself, before Slurm has ended it."""
    if not saves:
        return None  # The guard may not get to requeue the job, and we do not know what happens then.
    if plan.requeues_itself:
        return True
    if plan.config.chain:
        return _has_a_next_job(plan)
    if plan.can_be_requeued and plan.grace_s:
        return None  # Newer versions of Slurm requeue a job that ends in its grace time.
    return _has_a_next_job(plan)


def _has_a_next_job(plan: JobPlan) -> bool | None:
    """Return whether another job goes on with the training. Only an array is sure to have one."""
    if plan.array_takes_turns and plan.config.chain:
        return True
    if plan.runs_one_at_a_time or plan.config.chain:
        return None
    return False


def _prediction(plan: JobPlan, result: _SignalResult, seconds: float, comes_back: bool | None) -> Prediction:
    """Complete a prediction by checking that a save fits in the `seconds` that the job has."""
    saves, text = result
    ending = _COMES_BACK_TEXTS[comes_back]
    if saves is None:
        return Prediction(f"{text} {ending}", None, None, comes_back)
    if not saves:
        return Prediction(f"{text} {ending}", 0, False, comes_back)
    text += f" The job has {seconds:.0f} s to finish the step and save."
    if plan.save_s > seconds:
        text += f" That is too little, as saving takes {plan.save_s:.0f} s."
        saves = False
    return Prediction(f"{text} {ending}", seconds, saves, comes_back)
