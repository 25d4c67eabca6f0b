"""What a seed stands for: a job, how it is launched, and the strikes of each of its attempts.

A strike is a list of hits, which one rank sets off as it comes to a phase for the nth time. A trial has
either bursts of signals, whose outcome depends on races, or one of `FAULTS` in each attempt.
Some trials with faults are combined ones, whose jobs also have two or more of `combined.plan.FEATURES`.
"""

import random

from benchmarks.chaos.combined import plan as combined
from benchmarks.chaos.faults import AFTER, DEATHS, DISK_HITS, FAULTS, IN_A_STEP, RUN, SLURM

PHASES = ("imports", "restore", "forward", "collective", "validation", "save", "commit", "requeue", "exit")
ATTEMPTS, LATE_ATTEMPTS = 10, 3
SUPERVISED = ("spawn", *RUN)
_COMBINED = ("faults", "combined")
_SHARES = {
    ("bursts", "ranks"): 6,
    ("bursts", "spawn"): 4,
    ("bursts", "srun python"): 2,
    ("bursts", "srun preempt run"): 1,
    ("faults", "ranks"): 16,
    ("faults", "preempt run --restart"): 2,
    ("faults", "srun python"): 9,
    _COMBINED: 7,
    ("faults", "srun preempt run"): 3,
}
_DECK = random.Random(0).sample(list(_SHARES), sum(_SHARES.values()), counts=list(_SHARES.values()))
"""The seeds go round this, so that each launch has its share of a short run too."""


def make_trial(seed, attempts=ATTEMPTS):
    dice = random.Random(seed)
    rounds, place = divmod(seed, len(_DECK))
    kind, launch = _DECK[place]
    if (kind, launch) == _COMBINED:  # These go round their combinations, so that a short run has them all.
        earlier = rounds * _SHARES[_COMBINED] + _DECK[:place].count(_COMBINED)
        features = combined.COMBINATIONS[earlier % len(combined.COMBINATIONS)]
        trial = _combined_job(dice, features, cold=earlier % 5 == 3) | {"seed": seed}
        return _with_turns(dice, trial, combined.choose_faults(dice, trial, ATTEMPTS)[:attempts])
    trial = {"seed": seed, "kind": kind, "launch": launch, **_job(dice, kind, launch)}
    if kind == "bursts":
        trial["attempts"] = [_burst(dice, trial, last=n == ATTEMPTS - 1) for n in range(attempts)]
    else:
        trial["attempts"] = _strikes(dice, trial, _faults(dice, launch)[:attempts])
    return _equipped(trial)


def trial_of(launch, faults, **job):
    """A trial with just these faults. `job` replaces what a seed would choose."""
    dice = random.Random(0)
    trial = {"seed": 0, "kind": "faults", "launch": launch, **_job(dice, "faults", launch), **job}
    return _equipped(trial | {"attempts": _strikes(dice, trial, faults)})


def combined_trial_of(features, faults, **job):
    """A combined trial with just these faults, each as (fold, name). `job` is as for `trial_of`."""
    dice = random.Random(0)
    trial = _combined_job(dice, features, cold=False) | {"seed": 0, **job}
    return _with_turns(dice, trial, [{"fault": name, "fold": fold} for fold, name in faults])


def _combined_job(dice, features, cold):
    job = combined.choose_job(dice, features)
    size = 1 if cold else dice.choice([1, 2, 2])
    own = {"cold": cold, "flavour": "light" if cold else "plain", "size": size}
    helpers = _weighted(dice, {None: 6, "pool": 1, "executor": 1})
    return {"kind": "faults", **_job(dice, "faults", job["launch"]), **job, **own, "helpers": helpers}


def _with_turns(dice, trial, turns):
    if combined.CHILDREN in trial["features"]:
        combined.add_children(dice, turns)
    attempts = _strikes(dice, trial, [turn["fault"] for turn in turns])
    return _equipped(
        trial | {"attempts": [[each | turn] for (each,), turn in zip(attempts, turns, strict=True)]}
    )


def _equipped(trial):
    hits = {hit["name"] for strikes in trial["attempts"] for strike in strikes for hit in strike["hits"]}
    return trial | {"disk": not hits.isdisjoint(DISK_HITS), "pauses": "pause" in hits}


def _weighted(dice, shares):
    return dice.choices(list(shares), list(shares.values()))[0]


def _job(dice, kind, launch):
    # A warm process is unfit for testing how `preempt run` passes on signals, and a cold one costs seconds.
    cold = launch in RUN or (launch == "srun python" and dice.random() < 0.1)
    if cold:
        flavour = "lightning" if launch in SLURM and dice.random() < 0.06 else "light"
        size = 1 if flavour == "lightning" or launch not in SLURM else dice.choice([1, 1, 1, 2])
    else:
        flavour = _weighted(dice, {"plain": 6, "lightning": 1})
        size = dice.choice([2, 2, 2, 3, 4] if kind == "bursts" and launch not in SLURM else [1, 1, 2, 2])
    helpers = {None: 4, "pool": 2, "executor": 2, "wandb": 0.3 if cold else 1.5}
    return {
        "features": [],
        "cold": cold,
        "flavour": flavour,
        "size": size,
        "workers": _weighted(dice, {0: 7, 1: 2, 2: 1}),
        "helpers": _weighted(dice, helpers) if kind == "faults" else None,
        # Where Slurm cancels what it preempts, only the job's own requeue brings it back.
        "partition": dice.choice(["cancel", "cancel", "main", "nograce"]) if kind == "faults" else "main",
        "proctrack": dice.choice(["linuxproc", "linuxproc", "pgid"]),
        "options": {
            "sync": dice.choice(["notify", "notify", "notify", "broadcast"]),
            "save_every_steps": dice.choice([None, 2, 3]),
            "peer_timeout_s": 15,
        },
    }


def _faults(dice, launch):
    """Those after the guard come last, since the training is over by then."""
    possible = {name: fault.weight for name, fault in FAULTS.items() if launch in fault.launches}
    late = {name: possible.pop(name) for name in list(possible) if FAULTS[name].phases == AFTER}
    names = []
    for _ in range(ATTEMPTS - min(len(late), LATE_ATTEMPTS)):
        names.append(_weighted(dice, possible))
        if names[-1] == "hardware error" and launch in SLURM:
            del possible["hardware error"]  # The job may avoid that node, and the cluster has only four.
    while late and len(names) < ATTEMPTS and "completed" not in FAULTS[names[-1]].ends:
        names.append(_weighted(dice, late))
    return names


def _strikes(dice, trial, faults):
    return [[_single_strike(dice, trial, name, dice.randrange(trial["size"]))] for name in faults]


def _single_strike(dice, trial, name, by):
    fault, everyone = FAULTS[name], list(range(trial["size"]))
    # A warm rank is not below its supervisor, which therefore cannot shield its imports.
    is_shielded = trial["launch"] in SUPERVISED and trial["cold"]
    phase = dice.choice([each for each in fault.phases if each != "imports" or is_shielded])
    nth, ranks, to = 1, everyone, dice.choice(["task", "tree"])
    if fault.hits[0] in DEATHS:
        ranks, to = [dice.choice(everyone)] if fault.one_rank else everyone, "rank"
    elif phase in IN_A_STEP:
        ranks = dice.choice([everyone, everyone, [dice.choice(everyone)]])
    if phase in IN_A_STEP:
        nth = dice.randint(1, 3)
        if trial["helpers"] and fault.phases == IN_A_STEP and fault.hits[0] not in DEATHS:
            phase, to = "helpers", dice.choice(["task", "tree", "tree", "tree"])
    hits = [{"name": hit, "ranks": ranks, "to": to, "after_s": 0} for hit in fault.hits]
    return {"fault": name, "phase": phase, "nth": nth, "by": by, "hits": hits}


def _burst(dice, trial, last):
    # With no supervisor, a signal before the guard simply kills its rank.
    phase = dice.choice([each for each in PHASES if each != "imports" or trial["launch"] in SUPERVISED])
    strikes = [_burst_strike(dice, trial, phase)]
    ending = phase in ("save", "commit", "requeue", "exit")
    if ending and not (last and dice.random() < 0.5):  # Else it falls on a periodic save, or on the finish.
        warning = {"name": "USR2", "ranks": [dice.randrange(trial["size"])], "to": "rank", "after_s": 0}
        strikes.append({"phase": "forward", "nth": dice.randint(1, 2), "by": 0, "hits": [warning]})
    return strikes


def _burst_strike(dice, trial, phase):
    size, on_slurm = trial["size"], trial["launch"] in SLURM
    names = ["USR2"] * 5 + ["TERM"] * 3 + ["KILL"] * 3 + ["INT", "INT", "USR1"]
    if on_slurm:
        names += ["preemption"] * 6 + ["scancel"]
    elif phase not in ("requeue", "exit") and dice.random() < 0.3:
        names += ["STOP"]
    if phase == "imports":
        names = ["preemption"] if on_slurm else ["USR2", "USR2", "USR1", "TERM"]
    hits = []
    for name in dice.choices(names, k=dice.choice([1, 1, 2, 4])):
        targets = ["task", "tree"] if phase == "imports" else ["rank", "task", "tree", "tree"]
        hits.append(
            {
                "name": name,
                "ranks": dice.sample(range(size), dice.choice([1, 1, dice.randint(1, size), size])),
                "to": "rank" if name in ("KILL", "STOP") else dice.choice(targets),
                "after_s": dice.choice([0, 0, dice.uniform(0, 0.003), dice.uniform(0, 0.03)]),
            }
        )
    nth = dice.randint(1, 4) if phase in IN_A_STEP else 1
    by = 0 if phase in ("commit", "requeue") else dice.randrange(size)
    return {"phase": phase, "nth": nth, "by": by, "hits": hits}
