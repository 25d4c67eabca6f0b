"""Keeps an example in a Slurm job from finishing before the test's event lands, however late that is.

The examples pause in each step. After their first steps those pauses grow long, until the job is requeued.
"""

import itertools
import os
import sys
import time

_sleep, _pauses = time.sleep, itertools.count()


def paced(seconds):
    if "slurm_examples" not in sys._getframe(1).f_code.co_filename:
        _sleep(seconds)
    elif "SLURM_RESTART_COUNT" not in os.environ:
        _sleep(seconds if next(_pauses) < 25 else 1)


if "SLURM_JOB_ID" in os.environ:
    time.sleep = paced
