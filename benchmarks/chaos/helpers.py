"""Processes that a step depends on, started in the first step and used as a script would use them."""

import concurrent.futures
import functools
import multiprocessing
import os
import random
import time


def _double_when_told(begun, go, number):
    os.write(begun, b".")
    os.read(go, 1)
    return 2 * number


def _held_at_work(submit):
    """`submit` gives two forked workers a task each, and returns a function that waits for the results."""
    (has_begun, begun), (go, let_go) = os.pipe(), os.pipe()

    def use(meanwhile):
        results = submit(functools.partial(_double_when_told, begun, go), [1, 2])
        for _ in range(2):
            os.read(has_begun, 1)
        try:
            meanwhile()
        finally:
            os.write(let_go, b"..")
        assert list(results()) == [2, 4]

    return use


def _pool(cleanup):
    use = _held_at_work(lambda *work: pool.map_async(*work).get)  # First, so that the workers get its pipes.
    pool = cleanup.enter_context(multiprocessing.get_context("fork").Pool(2))
    return use


def _executor(cleanup):
    executor = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    cleanup.enter_context(executor)  # It forks at the first task.
    return _held_at_work(lambda *work: functools.partial(list, executor.map(*work)))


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
