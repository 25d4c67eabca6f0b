"""The start, a step, a save and a resume through each interface, beside the framework's own way.

    python -m benchmarks.interfaces
    python -m benchmarks.interfaces --only lightning trainer --models lora --scale 10

Each figure is our time over the framework's, in the same run. The model is distilgpt2, with random weights.
"""

import importlib
import multiprocessing
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks._report import Report, parser
from benchmarks.interfaces import commands, timeline
from benchmarks.interfaces.workload import STEPS, Workload

INTERFACES = ["guard", "lightning", "trainer", "accelerate", "submitit"]
ROWS = [*INTERFACES, "status", "drill"]
MODELS = ["full", "lora"]
TIMEOUT_S = 3600


def in_a_fork(function, *args):
    """A fork spares each attempt the imports. It is safe, since this process never computes with torch."""
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    process.join(TIMEOUT_S)
    process.kill()
    if process.exitcode != 0:
        raise RuntimeError(f"{function.__name__} has ended with the exit code {process.exitcode}")


def time_two_attempts(interface, train, workload, root):
    """The second attempt resumes from the first."""
    attempts = []
    with tempfile.TemporaryDirectory(dir=root) as name:
        folder = Path(name)
        for _ in range(2):
            if hasattr(interface, "launch"):
                interface.launch(train, workload, folder, TIMEOUT_S)
            else:
                in_a_fork(timeline.run_attempt, train, workload, folder)
            attempts.append(timeline.take_times(folder))
    first, second = attempts
    if second.last_step != 2 * STEPS:
        raise RuntimeError(f"{train.__module__}.{train.__name__} has not resumed, or has stopped too late")
    return {
        "start": first.start,
        "step": (first.step + second.step) / 2,
        "first save": first.save,
        "resume": second.start,
        "later save": second.save,
    }


def compare(name, workload, root, rounds):
    """By measure: our seconds and the framework's. The two sides take turns to go first."""
    interface = importlib.import_module(f"benchmarks.interfaces.with_{name}")
    sides = [interface.guarded, interface.own]
    seconds = defaultdict(lambda: {train: [] for train in sides})
    for turn in range(rounds):
        for train in reversed(sides) if turn % 2 else sides:
            for measure, value in time_two_attempts(interface, train, workload, root).items():
                seconds[measure][train].append(value)
    return {measure: list(map(statistics.median, each.values())) for measure, each in seconds.items()}


def show(report, what, ours_s, peer_s):
    report.row(f"{what}: {ours_s:.3f} s over {peer_s:.3f} s", f"{ours_s / peer_s:.2f}")


def parse_arguments():
    options = parser(__doc__)
    add = options.add_argument
    add("--only", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="default: both")
    add("--scale", type=int, choices=[1, 10], default=1, help="of the model and of the sweep (default: 1)")
    add("--rounds", type=int, choices=range(1, 100), default=1, metavar="N", help="default: 1")
    add("--dir", type=Path, help="on the disk to measure (default: the temporary folder)")
    return options.parse_args()


def main():
    args = parse_arguments()
    report = Report(args.tiny)
    timeline.quiet()
    # The jobs of submitit and of the drill run in other folders, and import this package.
    paths = [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory(prefix="preempt-benchmark-", dir=args.dir) as name:
        root = Path(name).resolve()
        for model in args.models:
            workload = Workload(lora=model == "lora", scale=args.scale, tiny=args.tiny)
            for interface in (each for each in args.only if each in INTERFACES):
                for measure, seconds in compare(interface, workload, root, args.rounds).items():
                    show(report, f"{interface}, {model}, {measure}", *seconds)
            if "drill" in args.only:
                show(report, f"drill, {model}", *commands.time_drill(workload, root, TIMEOUT_S))
        if "status" in args.only:
            runs = 2 if args.tiny else 10 * args.scale
            in_a_fork(commands.write_sweep, root / "sweep", runs)
            show(report, f"status, {runs} runs", *commands.time_status(root / "sweep", TIMEOUT_S))
    report.exit()


if __name__ == "__main__":
    main()
