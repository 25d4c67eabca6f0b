"""Hit jobs with seeded random faults until enough attempts have been interrupted. Exits 1 on any breach.

A failing trial keeps its folder, and `--only SEED` (with `--on-slurm` if it was) runs it again.
"""

import collections
import concurrent.futures
import itertools
import multiprocessing
import shutil
import sys
import tempfile
import time

from benchmarks import _report
from benchmarks.chaos.plan import ATTEMPTS, make_trial
from benchmarks.chaos.trial import Trial
from tests.support.slurm import unavailable

TINY_SEED = 2
"""Two supervised ranks with no workers: preempted on Slurm, and killed where there is no scheduler."""


def run_trial(seed, on_slurm, attempts):
    plan = make_trial(seed, on_slurm=on_slurm, attempts=attempts)
    folder = tempfile.mkdtemp(prefix=f"chaos-{seed}-")
    trial, breach = Trial(plan, folder), None
    try:
        trial.run_on_slurm() if on_slurm else trial.run_locally()
    except AssertionError as error:
        breach = f"seed {seed}{' on Slurm' * on_slurm}, in {folder}: {error}"
        for process in trial.sandbox.survivors():
            process.kill()
    hits = trial.all_hits()
    if breach is None:
        shutil.rmtree(folder)
    return plan, hits, breach


def soak(pool, workers, seeds, wanted, on_slurm, attempts_a_trial, counts):
    """Run trials until `wanted` attempts were interrupted, and yield the breaches."""
    where = "on Slurm" if on_slurm else "local"
    running = set()
    while True:
        if counts["where"][where] < wanted:
            running |= {
                pool.submit(run_trial, seed, on_slurm, attempts_a_trial)
                for seed in itertools.islice(seeds, workers - len(running))
            }
        if not running:
            return
        done, running = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
        for plan, attempts, breach in (future.result() for future in done):
            facts = {
                "where": where,
                "flavour": plan["flavour"],
                "ranks": plan["size"],
                "workers": plan["workers"],
            }
            for kind, value in facts.items():
                counts[kind][value] += len(attempts)
            for phase, name, _ in itertools.chain(*attempts):
                counts["signals"][name] += 1
                counts["phases"][phase] += 1
            counts["trials"]["breached" if breach else "exact"] += 1
            progress = f"{counts['where'][where]}/{wanted}"
            print(f"seed {plan['seed']} {where}: {'BREACH' if breach else 'ok'}; {progress}", flush=True)
            if breach:
                yield breach


def main():
    parser = _report.parser(__doc__)
    parser.add_argument("--local", type=int, default=450, help="interruptions with no scheduler")
    parser.add_argument("--slurm", type=int, default=50, help="interruptions on a private Slurm")
    parser.add_argument("--seed", type=int, default=0, help="the first trial's seed")
    parser.add_argument("--jobs", type=int, default=3, help="trials at a time")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run just these trials")
    parser.add_argument("--on-slurm", action="store_true", help="with --only")
    args = parser.parse_args()
    if args.tiny:
        args.local, args.slurm, args.jobs, args.seed = 1, 1, 1, TINY_SEED
    goals = {args.on_slurm: sys.maxsize} if args.only else {True: args.slurm, False: args.local}
    if goals.get(True) and (reason := unavailable()):
        parser.error(reason)
    counts, began, breaches = collections.defaultdict(collections.Counter), time.monotonic(), 0
    with concurrent.futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        for on_slurm, wanted in goals.items():
            seeds = iter(args.only or itertools.count(args.seed))
            for breach in soak(
                pool, args.jobs, seeds, wanted, on_slurm, 1 if args.tiny else ATTEMPTS, counts
            ):
                breaches += 1
                print(breach, file=sys.stderr, flush=True)
    for kind, counter in counts.items():
        print(f"{kind}: {', '.join(f'{name} {count}' for name, count in sorted(counter.items()))}")
    print(f"{counts['where'].total()} interruptions, {breaches} breaches, {time.monotonic() - began:.0f} s")
    return int(breaches > 0)


if __name__ == "__main__":
    sys.exit(main())
