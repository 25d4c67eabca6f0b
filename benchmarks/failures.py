"""How long a three-rank job outlives one rank's failure, until its last other process has exited.

Run `python -m benchmarks.failures`. It exits 1 if a target is missed.
"""

import signal
import sys
import tempfile
import time

from benchmarks._report import Report, parser
from tests.support.events import hang_in_native_code, raises, signals, touches
from tests.support.jobs import Job, at
from tests.support.processes import Sandbox

PEER_TIMEOUT_S = 20
FREEZE = signals("STOP")
CASES = [
    ("raises; the others in a Gloo collective", raises(ZeroDivisionError), [], 5),
    ("raises; the others stuck in native code", raises(ZeroDivisionError), [hang_in_native_code], 5),
    ("is killed; the others stuck in native code", signals("KILL"), [hang_in_native_code], PEER_TIMEOUT_S),
    ("is frozen", FREEZE, [], PEER_TIMEOUT_S),
    ("leaves its loop early", lambda _: sys.exit(0), [], PEER_TIMEOUT_S),
]


def outlives_s(rank, failure, others):
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(folder)
        events = at(3, touches("failed"), failure, rank=rank), at(3, *others)
        ranks = Job(sandbox).start(*events, size=3, options={"peer_timeout_s": PEER_TIMEOUT_S})
        failing = ranks.pop(rank)
        assert 0 not in ranks.wait(), ranks.output
        seconds = time.time() - (sandbox.folder / "failed").stat().st_mtime
        if failure is FREEZE:
            failing.signal(signal.SIGKILL)
        failing.wait()
        sandbox.close()
        return seconds


if __name__ == "__main__":
    tiny = parser(__doc__).parse_args().tiny
    report = Report(tiny)
    for what, failure, others, most_s in CASES[:1] if tiny else CASES:
        seconds = max(outlives_s(rank, failure, others) for rank in ((1,) if tiny else (0, 1)))
        report.row(f"a rank {what}", f"{seconds:.1f} s", seconds <= most_s, f"at most {most_s} s")
    report.exit()
