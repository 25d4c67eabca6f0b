"""A launcher for drills: `warm.py SIZE SCRIPT ...` has the tests' fork server start the ranks.

A drill starts its command five times, and each cold start would cost seconds a rank.
"""

import json
import os
import sys
import time
from pathlib import Path

size, argv = int(sys.argv[1]), sys.argv[2:]
logs = [Path("logs", f"warm-{os.getpid()}-{rank}").absolute() for rank in range(size)]
with open(os.environ["FORK_SERVER"], "w") as server:
    for rank, log in enumerate(logs):
        env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(size), "MEETING": f"file://{logs[0]}.store"}
        server.write(json.dumps({"argv": argv, "cwd": os.getcwd(), "env": env, "log": str(log)}) + "\n")
codes, deadline = [Path(f"{log}.code") for log in logs], time.monotonic() + 120
while not all(code.exists() for code in codes) and time.monotonic() < deadline:
    time.sleep(0.02)
print(*(log.read_text() for log in logs), sep="")
sys.exit(max(128 - code if code < 0 else code for code in (int(path.read_text()) for path in codes)))
