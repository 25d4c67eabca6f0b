"""What preemption, the time limit and scancel do to one launch line, taken from tables.

Preemption and scancel come as SIGTERM, so they depend on the process at which Slurm's signals arrive. The
time limit depends on what becomes of the warning. An outcome that is in no table is unknown.
"""

from __future__ import annotations

from preempt._tools.doctor.launch import Kind
from preempt._tools.doctor.plan import JobPlan, WarningFate
from preempt._tools.doctor.report import WHEN, Prediction

_ON_SIGTERM: dict[Kind | None, tuple[bool | None, str]] = {
    "supervisor": (True, "SIGTERM reaches `preempt run`, and the guard saves."),
    "python": (True, "SIGTERM reaches Python, and the guard saves."),
    "launcher": (True, "The launcher passes SIGTERM on, and the guard saves."),
    None: (False, "SIGTERM ends the batch shell, and Slurm then kills Python before it has saved."),
}
_AT_THE_LIMIT: dict[WarningFate, tuple[bool | None, str]] = {
    "arrives": (True, "The warning arrives, and the guard saves."),
    "unheard": (True, "No warning stops the job, so the guard's own timer saves."),
    "kills": (False, "The warning kills the job before the guard has saved."),
    "unknown": (None, "It is not certain what the warning does."),
}
_RETURNS = {
    True: "The job comes back.",
    False: "The job does not come back.",
    None: "It is not certain that the job comes back.",
}


def alike(outcome: Prediction) -> dict[str, Prediction]:
    return dict.fromkeys(WHEN, outcome)


def predict(plan: JobPlan) -> dict[str, Prediction]:
    saves, text = _on_sigterm(plan)
    return {
        "preemption": _preemption(plan),
        "time_limit": _time_limit(plan),
        "scancel": _prediction(plan, text, plan.seconds_after_term(), saves, comes_back=False),
    }


def _on_sigterm(plan: JobPlan) -> tuple[bool | None, str]:
    # linuxproc loses track of a process whose parent has died, and that process may then finish a save.
    if plan.launch.receiver is None and plan.site.tracker == "linuxproc":
        return None, "SIGTERM ends the batch shell, and Python saves only if Slurm fails to kill it."
    return _ON_SIGTERM.get(plan.launch.receiver, (None, "It is not certain that SIGTERM reaches Python."))


def _preemption(plan: JobPlan) -> Prediction:
    site = plan.site
    if not plan.preemptible:
        verb = "suspends jobs and resumes them" if site.preempt_mode == "SUSPEND" else "does not preempt"
        return Prediction(f"The partition {site.partition} {verb}, so nothing is lost.")
    saves, text = _on_sigterm(plan)
    gets_the_warning = site.sends_user_signal and plan.request and site.grace_s != 0
    if gets_the_warning and plan.warning != "arrives":
        return Prediction("This cluster sends the warning first, and it is not certain what that does.")
    if plan.grace_s:
        comes_back = _returns_after_a_stop(plan) if saves else None
    elif site.preempt_mode == "REQUEUE" and plan.slurm_requeues:
        comes_back = True
    elif site.preempt_mode is None and plan.slurm_requeues:
        comes_back = None
        text += " Slurm requeues the job, unless this cluster cancels preempted jobs."
    else:
        comes_back = _has_a_next_job(plan)
    if site.grace_s is None:
        text += " The grace time is unknown, and counted as none."
    elif site.grace_s and not plan.grace_s:
        text += f" The {site.grace_s} s of grace time pass unnoticed, as Slurm tells only what srun starts."
    return _prediction(plan, text, plan.seconds_after_term(plan.grace_s), saves, comes_back)


def _time_limit(plan: JobPlan) -> Prediction:
    if plan.has_no_limit:
        return Prediction("The job has no time limit.")
    fate = plan.warning
    lead_s = plan.request.lead_s if plan.request else 0
    timer_may_be_first = lead_s < plan.config.lead_s or plan.save is not None
    if fate == "kills" and (timer_may_be_first or plan.site.tracker != "cgroup"):
        return Prediction("The warning kills the job, unless the guard's own timer has stopped it before.")
    saves, text = _AT_THE_LIMIT[fate]
    seconds = lead_s if fate == "arrives" else plan.good_lead_s
    return _prediction(plan, text, seconds, saves, _returns_after_a_stop(plan) if saves else None)


def _returns_after_a_stop(plan: JobPlan) -> bool | None:
    """Whether the job comes back once its guard has saved, while the job is still running."""
    if plan.requeues_itself:
        return True
    # Newer versions of Slurm requeue a job that ends in its grace time.
    if plan.slurm_requeues and plan.grace_s and not plan.config.chain:
        return None
    return _has_a_next_job(plan)


def _has_a_next_job(plan: JobPlan) -> bool | None:
    if plan.array_takes_turns and plan.config.chain:
        return True
    may_have_one = plan.array_takes_turns or plan.is_singleton or plan.config.chain
    return None if may_have_one else False


def _prediction(
    plan: JobPlan, text: str, seconds: float, saves: bool | None, comes_back: bool | None
) -> Prediction:
    if not saves:
        return Prediction(f"{text} {_RETURNS[comes_back]}", None if saves is None else 0, saves, comes_back)
    text += f" It has {seconds:.0f} s to finish the step and save."
    if plan.save_s > seconds:
        text += f" That is too little, as saving takes {plan.save_s:.0f} s."
        saves = False
    return Prediction(f"{text} {_RETURNS[comes_back]}", seconds, saves, comes_back)
