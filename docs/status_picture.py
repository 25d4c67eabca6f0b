"""Makes status.svg from a real job on a private Slurm: python -m docs.status_picture"""

import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tests.job.slurm.batch import submit
from tests.support.events import at, awaits_save, hold, signals, sleeps
from tests.support.slurm import Cluster

SVG = """\
<svg viewBox="0 0 {width} {height}" width="{width}" xmlns="http://www.w3.org/2000/svg">
<style>text {{ font: {char_height}px monospace }} {styles}</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g>
</svg>
"""


def main():
    work = [at(step, sleeps(3), attempt=None) for step in range(1, 13)]
    faults = at(4, hold), at(9, awaits_save(6), signals("KILL"), rank=1, attempt=1)
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        job = submit(cluster, *work, *faults, sbatch=["--job-name=demo"], options={"save_every_steps": 6})
        job.wait_for_output("holding", count=2)
        job.preempt()
        assert job.wait() == "COMPLETED", job.output
        shown = cluster.run("preempt", "status", env={"FORCE_COLOR": 1, "TERM": "xterm", "COLUMNS": 90})
    console = Console(record=True, width=90)
    console.print(Text.from_ansi(shown.replace(f"{folder}/", "")))
    console.save_svg(str(Path(__file__).with_name("status.svg")), title="preempt status", code_format=SVG)


if __name__ == "__main__":
    main()
