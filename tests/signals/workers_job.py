"""Signals a DataLoader worker. Arguments: the start method, who shields it, how the parent ends it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
method, how, ending = sys.argv[1:]


def signal_from_outside(*pids):
    for signum in SIGNALS:
        subprocess.run(["sh", "-c", f"kill -{int(signum)} {' '.join(map(str, pids))}"], check=True)


def shield_late(worker_id):
    import preempt

    preempt.shield_worker(worker_id)


if __name__ == "__mp_main__":
    if how == "guard":
        signal_from_outside(os.getpid())  # Before torch is imported.
    else:  # A thread that does not block the signals, as in a BLAS pool.
        threading.Thread(target=time.sleep, args=(300,), daemon=True).start()

if __name__ == "__main__":
    from torch.utils.data import DataLoader

    from preempt.signals._workers import shielding

    with contextlib.ExitStack() as guard:
        if how == "guard":
            guard.enter_context(shielding([signal.SIGHUP]))
        init = None if how == "guard" else shield_late
        loader = DataLoader(range(9), num_workers=1, multiprocessing_context=method, worker_init_fn=init)
        batches = iter(loader)
        (worker,) = batches._workers
        if how == "guard":
            signal_from_outside(worker.pid)
        next(batches)
        if how == "init, and no guard":  # The owner's terminate() is then a plain SIGTERM.
            SIGNALS = SIGNALS[1:]
        elif how == "init":
            guard.enter_context(shielding([signal.SIGHUP]))
        with open(f"/proc/{worker.pid}/stat") as stat:
            server = {int(stat.read().rpartition(")")[2].split()[1])} - {os.getpid()}
        signal_from_outside(worker.pid, *server)
        assert [next(batches).item() for _ in range(7)] == list(range(1, 8))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        print(f"worker {worker.pid} lives")

        if ending == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        worker.terminate()
        worker.join(30)
        assert worker.exitcode == 0, worker.exitcode
        if method == "fork":
            other = multiprocessing.get_context(method).Process(target=time.sleep, args=(60,))
            other.start()
            program = subprocess.Popen(["sleep", "60"])
            subprocess.run(["sh", "-c", f"kill {other.pid} {program.pid}"], check=True)
            other.join(30)
            assert (other.exitcode, program.wait(30)) == (-signal.SIGTERM, -signal.SIGTERM)
