"""Processes that a step depends on, started in the first step and used as a script would use them."""

import concurrent.futures
import functools
import multiprocessing
import random
import time


def _slow_double(number):
    time.sleep(0.02)
    return 2 * number


def _pool(cleanup):
    pool = cleanup.enter_context(multiprocessing.get_context("fork").Pool(2))

    def use(meanwhile):
        pending = pool.map_async(_slow_double, [1, 2])
        meanwhile()
        assert pending.get() == [2, 4]

    return use


def _executor(cleanup):
    executor = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    cleanup.enter_context(executor)

    def use(meanwhile):
        pending = executor.map(_slow_double, [1, 2])
        meanwhile()
        assert list(pending) == [2, 4]

    return use


def _wandb(_cleanup):
    state = random.getstate()  # A script would start wandb before it resumes, and so move no generator.
    import wandb

    run = wandb.init(mode="offline", settings=wandb.Settings(silent=True))
    random.setstate(state)

    def use(meanwhile):
        meanwhile()
        for _ in range(3):  # The first writes to a dead service may still succeed.
            time.sleep(0.01)
            run.log({"loss": 1.0})

    return use


def user(kind, cleanup):
    """A function for each step, which calls its argument while the helpers are at work."""
    if kind is None:
        return lambda _meanwhile: None
    start = {"pool": _pool, "executor": _executor, "wandb": _wandb}[kind]
    started = functools.cache(lambda: start(cleanup))
    return lambda meanwhile: started()(meanwhile)
