"""Hit jobs with seeded random faults until enough attempts have been interrupted. Exits 1 on any breach.

A trial with a breach keeps its folder, and `--only SEED` runs it again.
"""

import collections
import concurrent.futures
import itertools
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback

import psutil

from benchmarks import _report
from benchmarks.chaos.combined.trial import CombinedTrial
from benchmarks.chaos.faults import SLURM
from benchmarks.chaos.plan import make_trial
from benchmarks.chaos.trial import Trial
from tests.support import faulty_disk, slurm
from tests.support.processes import shared_folder

TINY_SEEDS = (7, 16)
"""Their first attempts are interrupted: one with no scheduler, and one on Slurm."""


def run_trial(plan):
    """Returns the fault and the hits of each attempt that was cut short, and the breach if there was one."""
    folder = tempfile.mkdtemp(prefix=f"chaos-{plan['seed']}-")
    trial, breach = (CombinedTrial if plan["features"] else Trial)(plan, folder), None
    try:
        trial.run()
        shutil.rmtree(folder)
    except AssertionError as error:
        breach = f"{error}\nIts files are in {folder}"
    except Exception:
        breach = f"the trial itself failed, in {folder}:\n{traceback.format_exc()}"
    cut_short = [
        (each.strikes[0].get("fault", "burst of signals"), each.hits)
        for each in trial.attempts
        if each.hits and each.ended != "completed"
    ]
    return cut_short, breach


def run_trials(plans, most):
    """Yield each plan with its result. Most trials mainly wait, so one is added while a core has room."""
    shared_folder()  # Before the fork, so that the workers share their fork servers.
    cores, running = len(os.sched_getaffinity(0)), {}
    with concurrent.futures.ProcessPoolExecutor(most, multiprocessing.get_context("fork")) as pool:
        while True:
            spare = psutil.cpu_percent() < 85
            room = min(most - len(running), max(cores + 1 - len(running), spare))
            running |= {pool.submit(run_trial, plan): plan for plan in itertools.islice(plans, room)}
            if not running:
                return
            time.sleep(0.5)
            for future in [future for future in running if future.done()]:
                yield running.pop(future), *future.result()


def enough_plans(first_seed, wanted, so_far, with_slurm):
    """Those for Slurm take longest, and so come first. Local ones make up for hits that stopped nothing."""
    plans = (make_trial(seed) for seed in itertools.count(first_seed))
    planned, plans = [], (plan for plan in plans if with_slurm or plan["launch"] not in SLURM)
    while sum(len(plan["attempts"]) for plan in planned) < wanted:
        planned.append(next(plans))
    yield from sorted(planned, key=lambda plan: plan["launch"] not in SLURM)
    local = (plan for plan in plans if plan["launch"] not in SLURM)
    yield from itertools.takewhile(lambda _: so_far() < wanted, local)


def count(counts, plan, cut_short):
    facts = {
        "where": "on Slurm" if plan["launch"] in SLURM else "local",
        "launch": plan["launch"],
        "flavour": plan["flavour"],
        "ranks": plan["size"],
        "workers": plan["workers"],
        "helpers": plan["helpers"] or "none",
    }
    for fault, hits in cut_short:
        for kind, value in facts.items():
            counts[kind][value] += 1
        counts["faults"][fault] += 1
        counts["combined"]["yes" if plan["features"] else "no"] += 1
        for feature in plan["features"]:
            counts["features"][feature] += 1
        for pair in itertools.combinations(plan["features"], 2):
            counts["pairs of features"][" with ".join(pair)] += 1
        for hit in hits:
            counts["hits"][hit.name] += 1
            counts["phases"][hit.phase] += 1
            if hit.name in ("USR1", "USR2", "TERM", "INT"):
                counts["signalled"][hit.to] += 1


def parse_arguments():
    parser = _report.parser(__doc__)
    parser.add_argument("--interruptions", type=int, default=1000, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0, help="the first trial's seed")
    parser.add_argument("--jobs", type=int, default=24, help="the most trials at a time")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run just these trials")
    parser.add_argument("--no-slurm", action="store_true", help="pass over the trials that need Slurm")
    args = parser.parse_args()
    if reason := faulty_disk.unavailable() or (not args.no_slurm and slurm.unavailable()):
        parser.error(reason)
    return args


def main():
    args = parse_arguments()
    counts, began, breached = collections.defaultdict(collections.Counter), time.monotonic(), []
    if args.tiny:
        plans = (make_trial(seed, attempts=1) for seed in TINY_SEEDS)
    elif args.only:
        plans = map(make_trial, args.only)
    else:
        plans = enough_plans(args.seed, args.interruptions, counts["where"].total, not args.no_slurm)
    for plan, cut_short, breach in run_trials(plans, args.jobs):
        count(counts, plan, cut_short)
        counts["trials"]["breached" if breach else "exact"] += 1
        what = ", ".join([f"seed {plan['seed']}", plan["kind"], plan["launch"], *plan["features"]])
        progress = f"{counts['where'].total():>4} interruptions, {time.monotonic() - began:>4.0f} s"
        print(f"{progress}: {what}: {'BREACH' if breach else 'ok'}", flush=True)
        if breach:
            breached.append(plan["seed"])
            print(f"{breach}\nTo replay it: python -m benchmarks.chaos --only {plan['seed']}\n", flush=True)
    for kind, counter in counts.items():
        separator = "; " if kind == "faults" else ", "  # Their names have commas.
        print(f"{kind}: {separator.join(f'{name} {number}' for name, number in sorted(counter.items()))}")
    print(
        f"{counts['where'].total()} interruptions, {len(breached)} breaches, {time.monotonic() - began:.0f} s"
    )
    if breached:
        print("To replay them: python -m benchmarks.chaos --only", *sorted(breached))
    return int(bool(breached))


if __name__ == "__main__":
    sys.exit(main())
