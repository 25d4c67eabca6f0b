"""The CPU time of `preempt doctor`, start-up included, on a generated script with many launch lines."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._report import Report, parser

HEADER = "#!/bin/bash\n#SBATCH --time=60 --signal=USR2@120 --requeue --open-mode=append\n"
LAUNCHES = {"that need no change": ("preempt run -- python", 0), "that each get an edit": ("torchrun", 1)}


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    tiny = parser(__doc__).parse_args().tiny
    report, count = Report(tiny), 10 if tiny else 1000
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text("import preempt\npreempt.Guard()\n")
        for kind, (program, exit_code) in LAUNCHES.items():
            lines = [f"srun {program} train.py --seed {seed}\n" for seed in range(count)]
            Path(folder, "job.sbatch").write_text(HEADER + "".join(lines))
            before = cpu_seconds_of_children()
            # With no PATH, the doctor finds no Slurm to ask.
            command = [sys.executable, "-m", "preempt", "doctor", "job.sbatch"]
            done = subprocess.run(command, cwd=folder, env={"PATH": ""}, capture_output=True, timeout=120)
            seconds = cpu_seconds_of_children() - before
            assert done.returncode == exit_code, done
            report.row(f"{count} launch lines {kind}", f"{seconds:.2f} s", seconds < 1, "under 1 s")
    report.exit()


if __name__ == "__main__":
    main()
