"""A launcher for drills: `warm.py SERVER SIZE SCRIPT ...` has one of the tests' fork servers start the ranks.

A drill starts its command five times, and each cold start would cost seconds a rank. The server is outside
the drill's protection of files, so each rank enters that first, as a task of srun does.
"""

import os
import sys
from pathlib import Path

from tests.support.zygote import Child

server, size, *argv = sys.argv[1:]
shared = {"WORLD_SIZE": size}
if size != "1":
    shared["MEETING"] = Path("logs", f"warm-{os.getpid()}.store").absolute().as_uri()
ranks = [
    Child(
        server,
        [str(Path(__file__).with_name("protected.py")), *argv],
        cwd=os.getcwd(),
        env={**os.environ, **shared, "RANK": str(rank)},
        tied=True,
    )
    for rank in range(int(size))
]
codes = [rank.wait(120) for rank in ranks]
sys.exit(max(128 - code if code < 0 else code for code in codes))
