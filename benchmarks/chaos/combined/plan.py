"""Which features a combined trial has, and the order of its faults."""

import itertools

from benchmarks.chaos.faults import AFTER, FAULTS

RETRIES, CHAIN, COMMANDS, CHILDREN = FEATURES = ("retries", "chain", "several commands", "child jobs")
COMBINATIONS = [each for count in (4, 3, 2) for each in itertools.combinations(FEATURES, count)]
FIRST_CHILD_FOLD = 2
"""A child job trains a fold of its own, so its result is like no other."""
_IN_A_RERUN = ("early preemption", "preemption in a long start")


def choose_job(dice, features):
    """The part of a trial's plan that says how its job is submitted."""
    supervised = RETRIES in features or CHAIN in features
    return {
        "features": list(features),
        "launch": "srun preempt run" if supervised else "srun python",
        "retries": dice.choice([1, 1, 2]) if RETRIES in features else 0,
        "chain": dice.choice(["array", "singleton"]) if CHAIN in features else None,
        # Some sites with chains forbid requeues. On the others, Slurm itself may requeue a preempted link.
        "requeue": CHAIN not in features or dice.random() < 0.4,
        "folds": 2 if COMMANDS in features else 1,
    }


def choose_faults(dice, trial, count):
    """`count` turns. Each has a fault's name, and says which run of which command it is meant for."""
    possible = {name: fault.weight for name, fault in FAULTS.items() if trial["launch"] in fault.launches}
    late = {name: possible.pop(name) for name in list(possible) if FAULTS[name].phases == AFTER}
    if trial["folds"] == 1:
        names = _in_training(dice, possible, count - 1) + _pick(dice, late)
        return [{"fault": name, "fold": 0} for name in names]
    first = _in_training(dice, possible, dice.randint(1, 3), ends_in_a_retry=bool(trial["retries"]))
    if not trial["retries"]:
        first += _pick(dice, late)
    second = _in_training(dice, possible, count - len(first) - 2, begins_with_a_retry=bool(trial["retries"]))
    return [
        *({"fault": name, "fold": 0} for name in first),
        *({"fault": name, "fold": 1} for name in second + _pick(dice, late)),
        # This one hits the finished first command as it runs again, while the second waits to go on.
        {"fault": dice.choice(_IN_A_RERUN), "fold": 0, "rerun": True},
    ]


def _pick(dice, weights, fits=lambda _fault: True):
    names = [name for name in weights if fits(FAULTS[name])]
    return dice.choices(names, [weights[name] for name in names])


def _in_training(dice, possible, count, *, begins_with_a_retry=False, ends_in_a_retry=False):
    """No three in a row may save nothing. The job would fail, and a new job has new default folders.

    With a retry at the end of one command and at the beginning of the next, both fall into one start.
    """
    names, unsaved = [], 0
    for number in range(count):
        left = count - 1 - number
        if (begins_with_a_retry and not number) or (ends_in_a_retry and not left):
            names += _pick(dice, possible, lambda fault: fault.retried)
        elif unsaved >= 2 or (ends_in_a_retry and left == 1):
            names += _pick(dice, possible, lambda fault: fault.saves)
        else:
            names += _pick(dice, possible)
        fault = FAULTS[names[-1]]
        unsaved = 0 if fault.saves else unsaved + ("preemption" not in fault.hits)
    return names


def add_children(dice, turns):
    """Let the training submit two jobs, each just before a fault. One of them starts only after the fault."""
    chosen = dice.sample([turn for turn in turns[:6] if not turn.get("rerun")], min(2, len(turns)))
    for number, turn in enumerate(chosen):
        turn["child"] = {
            "fold": FIRST_CHILD_FOLD + number,
            "starts_late": bool(number),
            "supervised": dice.random() < 0.6,
        }
