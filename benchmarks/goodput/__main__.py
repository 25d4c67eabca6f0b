"""How much of an allocation ends up as kept work.

    python -m benchmarks.goodput               # all three parts
    python -m benchmarks.goodput --only cost

race: the tuned contenders of `survival` train through one seeded schedule of faults, on a private Slurm each.
cost: what periodic saves cost a job of 1 GiB, and from that the loss at one unwarned kill every two hours.
retry: the time from a kill to the next step under `preempt run --retry`, beside a cold start.
"""

from benchmarks import _report
from benchmarks.goodput import cost, race, retry
from tests.support.slurm import unavailable

PARTS = {"race": race, "cost": cost, "retry": retry}


def main():
    parser = _report.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=5, help="the race's seconds on a cluster for one here")
    parser.add_argument("--peer-save-min", type=float, default=15, help="between the peers' periodic saves")
    args = parser.parse_args()
    if reason := unavailable():
        parser.error(reason)
    report = _report.Report(args.tiny)
    for name in args.only:
        PARTS[name].run(report, args)
    report.exit()


if __name__ == "__main__":
    main()
