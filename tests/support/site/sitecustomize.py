"""Runs first in every Python that the tests start. Each part is turned on by a variable of its own."""

import os


def start_and_end_quickly():
    """A quarter of a short torch process's CPU time goes to looking for garbage among imported modules."""
    import atexit
    import gc

    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def pace_the_examples():
    """Keep an example in a Slurm job from finishing before the test's event lands, however late that is.

    The examples pause in each step. After the first steps those pauses grow long, until the job is requeued.
    """
    import itertools
    import sys
    import time

    sleep, pauses = time.sleep, itertools.count()

    def paced(seconds):
        if "slurm_examples" not in sys._getframe(1).f_code.co_filename:
            sleep(seconds)
        elif "SLURM_RESTART_COUNT" not in os.environ:
            sleep(seconds if next(pauses) < 25 else 1)

    time.sleep = paced


def is_the_task():
    """Of an attached job, that is the child of its supervisor."""
    import sys

    if "preempt.integrations._submitit" in sys.orig_argv:
        return sys.orig_argv[1:3] == ["-u", "-u"]
    return os.environ.get("SLURM_TASK_PID") == str(os.getpid())


if os.environ.get("TESTS_WARM_TASKS") and is_the_task():
    from tests.support.zygote import stand_in

    stand_in(os.environ["TESTS_WARM_TASKS"])
if os.environ.get("TESTS_LAZY_GC"):
    start_and_end_quickly()
if "TESTS_PACED" in os.environ and "SLURM_JOB_ID" in os.environ:
    pace_the_examples()
