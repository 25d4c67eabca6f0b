"""The training of a child job. It stays in its guard until its parent's fault has come and gone.

Its argument is the beginning of the names of its files.
"""

import json
import sys
import time
from pathlib import Path

from benchmarks.chaos.plain_training import FOLD, train

files = Path(sys.argv[1])


def reach(phase, **facts):
    if phase == "resumed":
        files.with_suffix(".run").write_text(facts["dir"])
    if phase == "validation":
        while not files.with_suffix(".go").exists():
            time.sleep(0.2)
        time.sleep(0.3)  # A stop that was meant for the parent gets the time to arrive.


result = train(0, 1, 0, {}, reach)
files.with_name(f"result-{FOLD}-0.json").write_text(json.dumps(result))
