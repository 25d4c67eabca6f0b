"""A loop whose step 3 is in the hands of helper processes when its whole tree is signalled.

Arguments: the start method, when the helpers are made, and the signal. They are made `first` of all,
`before` the guard's block but after `Guard()`, or `inside` the block.
"""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import sys

import psutil

import preempt


def signal_tree(root, signum):
    """Children first, as Slurm does."""
    top = psutil.Process(root)
    for process in [*top.children(recursive=True), top]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


def make_helpers(stack, context):
    executor = concurrent.futures.ProcessPoolExecutor(1, mp_context=context)
    helpers = [stack.enter_context(each) for each in (context.Pool(1), executor, context.Manager())]
    executor.submit(int).result(60)
    return helpers


if __name__ == "__main__":
    method, when, name = sys.argv[1:]
    context, root = multiprocessing.get_context(method), os.getsid(0)
    with contextlib.ExitStack() as stack:
        helpers = make_helpers(stack, context) if when == "first" else None
        guard = preempt.Guard(dir="run")
        helpers = make_helpers(stack, context) if when == "before" else helpers
        stack.enter_context(guard)
        pool, executor, manager = helpers or make_helpers(stack, context)
        shared = manager.dict()
        guard.resume()
        while guard.steps < 1000:
            if guard.steps == 2:
                pool.apply_async(signal_tree, (root, signal.Signals[name])).get(60)
            shared["sum"] = sum(pool.map(abs, [-1, -2])) + executor.submit(abs, -3).result(60)
            assert shared["sum"] == 6
            guard.step()
