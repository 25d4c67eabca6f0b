"""What a seed stands for: a job, and the faults of each of its attempts."""

import random

PHASES = ("imports", "restore", "forward", "collective", "validation", "save", "commit", "requeue", "exit")
ATTEMPTS = 6


def make_trial(seed, *, on_slurm, attempts=ATTEMPTS):
    dice = random.Random(seed)
    size = dice.choice([2, 2, 2, 3] if on_slurm else [2, 3, 4])
    trial = {
        "seed": seed,
        "flavour": dice.choice(["plain", "plain", "lightning"]),
        "size": size,
        "workers": dice.choice([0, 0, 1, 2]),
        "supervised": dice.random() < 0.4,
        "options": {
            "sync": dice.choice(["notify", "notify", "notify", "broadcast"]),
            "save_every_steps": dice.choice([None, 2, 3]),
            "peer_timeout_s": 15,
        },
    }
    trial["attempts"] = [_attempt(dice, trial, on_slurm, last=n == ATTEMPTS - 1) for n in range(attempts)]
    return trial


def _attempt(dice, trial, on_slurm, last):
    """Each strike is fired by one rank, when it comes to a phase for the nth time."""
    # With no supervisor, a signal before the guard simply kills its rank.
    phase = dice.choice([each for each in PHASES if each != "imports" or trial["supervised"]])
    nth = dice.randint(1, 5) if phase in ("forward", "collective") else 1
    strikes = [_strike(dice, trial["size"], phase, nth, on_slurm)]
    ending = phase in ("save", "commit", "requeue", "exit")
    if ending and not (last and dice.random() < 0.5):  # Else it falls on a periodic save, or on the finish.
        warning = {"signal": "USR2", "ranks": [dice.randrange(trial["size"])], "tree": False, "after_s": 0}
        strikes.append({"phase": "forward", "nth": dice.randint(1, 4), "by": 0, "hits": [warning]})
    return strikes


def _strike(dice, size, phase, nth, on_slurm):
    signals = ["USR2"] * 5 + ["TERM"] * 3 + ["KILL"] * 3 + ["INT", "INT", "USR1"]
    if on_slurm:
        signals += ["preempt"] * 6 + ["scancel"]
    elif phase not in ("requeue", "exit") and dice.random() < 0.3:
        signals += ["STOP"]
    if phase == "imports":
        signals = ["preempt"] if on_slurm else ["USR2", "USR2", "USR1", "TERM"]
    hits = [
        {
            "signal": dice.choice(signals),
            "ranks": dice.sample(range(size), dice.choice([1, 1, dice.randint(1, size), size])),
            "tree": dice.random() < 0.5,
            "after_s": dice.choice([0, 0, dice.uniform(0, 0.003), dice.uniform(0, 0.03)]),
        }
        for _ in range(dice.choice([1, 1, 2, 4]))
    ]
    by = 0 if phase in ("commit", "requeue") else dice.randrange(size)
    return {"phase": phase, "nth": nth, "by": by, "hits": hits}
