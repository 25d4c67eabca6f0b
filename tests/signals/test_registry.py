import asyncio
import concurrent.futures
import ctypes
import multiprocessing
import os
import queue
import signal
import threading
import time
from signal import SIGTERM, SIGUSR1, SIGUSR2

import pytest

from preempt import PreemptError, signals


def nothing(*_):
    pass


def test_a_signal_has_one_owner_and_many_listeners():
    heard, handled = queue.Queue(), []
    with (
        signals.claim("usr1", lambda signum, _frame: handled.append(signum), owner="first"),
        signals.subscribe(SIGUSR1, lambda _: 1 / 0),
        signals.subscribe(SIGUSR1, lambda signum: heard.put((signum, threading.current_thread()))),
    ):
        assert signals.owners() == {SIGUSR1: "first"}
        with pytest.raises(PreemptError, match="second cannot claim SIGUSR1: first owns it"):
            signals.claim(SIGUSR1, nothing, owner="second")
        signal.raise_signal(SIGUSR1)
        signum, thread = heard.get(timeout=10)
    assert handled == [signum] == [SIGUSR1] and thread is not threading.main_thread()
    assert heard.empty() and signals.owners() == {}
    assert signal.set_wakeup_fd(-1) == -1


def test_a_plain_handler_is_named_kept_by_listeners_and_restored_after_a_claim():
    calls = []

    def plain(*_):
        calls.append("plain")

    signal.signal(SIGUSR2, plain)
    with signals.subscribe(SIGUSR2, nothing):
        assert signals.owners()[SIGUSR2].endswith(".plain")
        signal.raise_signal(SIGUSR2)
        with signals.claim(SIGUSR2, lambda *_: calls.append("owner"), owner="owner"):
            signal.raise_signal(SIGUSR2)
        signal.raise_signal(SIGUSR2)
    assert calls == ["plain", "owner", "plain"]
    assert signal.signal(SIGUSR2, signal.SIG_DFL) is plain


def test_a_listener_hears_while_the_main_thread_sits_in_native_code():
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    deadline = (ctypes.c_long * 2)(int(time.time()) + 20, 0)
    with signals.subscribe(SIGUSR1, lambda _: libc.pthread_mutex_unlock(mutex)):
        threading.Timer(0.1, os.kill, [os.getpid(), SIGUSR1]).start()
        assert libc.pthread_mutex_timedlock(mutex, deadline) == 0  # No signal interrupts this call.


@pytest.mark.parametrize("loop_first", [True, False])
def test_the_wakeup_descriptor_is_shared_with_asyncio(loop_first):
    async def both_hear():
        loop, theirs, ours = asyncio.get_running_loop(), asyncio.Queue(), queue.Queue()
        if loop_first:
            loop.add_signal_handler(SIGUSR2, theirs.put_nowait, None)
        with signals.subscribe(SIGUSR1, ours.put):
            if not loop_first:
                loop.add_signal_handler(SIGUSR2, theirs.put_nowait, None)
            for _ in range(2):
                signal.raise_signal(SIGUSR1)
                signal.raise_signal(SIGUSR2)
                await asyncio.wait_for(theirs.get(), 10)
                assert ours.get(timeout=10) == SIGUSR1
        signal.raise_signal(SIGUSR2)
        await asyncio.wait_for(theirs.get(), 10)
        assert ours.empty() and theirs.empty()

    asyncio.run(both_hear())


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_forked_child_is_killable_at_once_and_tells_the_parent_nothing():
    heard = []
    with signals.claim(SIGTERM, nothing, owner="parent"), signals.subscribe(SIGTERM, heard.append):
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
            child.start()
            child.terminate()
            child.join(40)
            assert child.exitcode == -SIGTERM
    assert heard == []


def test_bad_claims_are_refused():
    with pytest.raises(PreemptError, match="cannot be caught"):
        signals.claim("KILL", nothing, owner="x")
    with pytest.raises(PreemptError, match="not callable"):
        signals.subscribe(SIGUSR1, None)
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        pytest.raises(PreemptError, match="main thread only"),
    ):
        pool.submit(signals.claim, SIGUSR1, nothing, owner="x").result(10)
