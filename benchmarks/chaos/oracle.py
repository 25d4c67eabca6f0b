"""What must be true of a trial's attempts, and of its end. Any breach is an AssertionError."""

import itertools
import signal

from benchmarks.chaos.faults import FAULTS
from preempt._run import record

STEPS = 24
CODES = {"USR2": 75, "TERM": 143, "INT": 130, "KILL": 75, "STOP": 75}


def is_finished(run_dir):
    return (run_dir / "finished.json").exists()


def check_checkpoints(run_dir, attempts):
    assert not any(run_dir.glob("step-*.damaged*")), "a corrupt checkpoint"  # A resume gives it this name.
    assert all(each.saved_after >= each.saved_before for each in attempts), "a checkpoint was lost"


def check_single_fault(attempts):
    """Check the last of `attempts`."""
    attempt = attempts[-1]
    if not attempt.hits:
        assert attempt.ended == "completed", f"an undisturbed attempt ended as {attempt.ended!r}"
        return
    ends = set(FAULTS[attempt.strikes[0]["fault"]].ends)
    if _attempts_without_progress(attempts) >= 3 and "preemption" not in attempt.names:
        ends.add("failed")
    check_outcome(attempt, ends)


def check_outcome(attempt, ends=None):
    """Check an attempt that was hit by its fault. `ends` replaces the endings that the fault allows."""
    name, step = attempt.strikes[0]["fault"], attempt.hits[0].step
    fault = FAULTS[name]
    allowed = set(ends or fault.ends)
    if fault.saves and step >= STEPS - 2:  # The training may be over before all ranks know of the stop.
        allowed.add("completed")
    if step >= STEPS and not fault.endless:
        allowed.add("completed")
    assert attempt.ended in allowed, (
        f"{name}: it ended as {attempt.ended!r}, not {' or '.join(sorted(allowed))}"
    )
    assert not fault.saves or attempt.saved_after >= step, (
        f"{name}: work was lost: hit in step {step}, but saved at step {attempt.saved_after}"
    )


def _attempts_without_progress(attempts):
    """In a row, up to the last. Preempted ones do not count."""
    stalled = itertools.takewhile(lambda each: each.saved_after == each.saved_before, reversed(attempts))
    return sum("preemption" not in each.names for each in stalled)


def check_requeues(attempts, requeues):
    """`attempts` are those of one Slurm job, which called `scontrol requeue` that many times."""
    if not any("pause" in each.names for each in attempts):  # Else a call with no answer is made again.
        # A killed rank may have had its scontrol under way, and a scancel makes one that does nothing.
        spare = sum(bool(each.names & {"KILL", "scancel"}) for each in attempts)
        assert requeues <= len(attempts) - 1 + spare, "a double requeue"


def check_local_burst(run_dir, attempts, supervised, codes, events):
    attempt = attempts[-1]
    names, finished = attempt.names, is_finished(run_dir)
    ends = [event for event in events if event["event"] == "end"]
    deadly = names & {"KILL", "STOP"}
    assert len(ends) <= 1 or deadly, "it ended twice"
    assert finished or 0 not in codes, "an unfinished job looks finished"
    allowed = {CODES[name] for name in names - {"USR1"}} | ({0} if finished else set())
    if _gave_up_for_lack_of_progress(run_dir) or (finished and deadly):
        allowed.add(1)
    if deadly:
        allowed |= {-signal.SIGKILL, 1} if supervised and not ends else {-signal.SIGKILL}
    if names and (ends or any(hit.phase == "imports" for hit in attempt.hits)):
        # With no batch job, a signal outside the guard's block is the process's own affair again.
        allowed |= {-signal.Signals[f"SIG{name}"] for name in names} | ({1} if supervised else set())
    assert set(codes) <= allowed, "a wrong exit code"
    if ends and not deadly and ends[0]["outcome"] != "aborted":
        assert ends[0]["outcome"] in ("stopped", "finished"), "no clean stop"
        assert {code for code in codes if code >= 0} <= {ends[0]["code"]} or finished, "ranks differ"
        assert ends[0]["saved_step"] == ends[0]["step"], "work was lost"


def check_slurm_bursts(run_dir, attempts, supervised, size, state):
    """`attempts` are those of one Slurm job."""
    last, finished = attempts[-1], is_finished(run_dir)
    assert finished or state != "COMPLETED", "an unfinished job looks finished"
    assert all(each.names & {"USR2", "KILL", "preemption"} for each in attempts[:-1]), "a wrong requeue"
    if state != "COMPLETED" and not finished:
        killed = {rank for hit in last.hits if hit.name == "KILL" for rank in hit.ranks}
        for_good = last.names & {"TERM", "INT", "scancel"} or (len(killed) == size and not supervised)
        # A scancel may also find the job in the queue, just after its requeue.
        assert (
            for_good
            or state == "CANCELLED"
            or _attempts_without_progress(attempts) >= 3
            or _gave_up_for_lack_of_progress(run_dir)
        ), "the job was lost"
    assert state != "CANCELLED" or any("scancel" in each.names for each in attempts), "a wrong cancel"


def _gave_up_for_lack_of_progress(run_dir):
    """Three attempts in a row have saved no new step, and so the last has failed the job."""
    ends = [event for event in record.read(run_dir) if event["event"] == "end"][-3:]
    if len(ends) < 3 or any(end["progressed"] for end in ends):
        return False
    raised = ends[-1]["outcome"] == "failed" and ends[-1]["cause"] in (None, "terminated")
    return ends[-1]["code"] == 1 and not raised


def check_the_end(run_dir, results, undisturbed):
    events = [event for event in record.read(run_dir) if event["event"] in ("save", "resume")]
    for earlier, later in itertools.pairwise(events):
        assert later["step"] >= earlier["step"], f"a checkpoint was lost: {earlier} is followed by {later}"
    assert len(results) == len(undisturbed), "a rank left no result"
    assert all(calm["steps"] == STEPS for calm in undisturbed)
    pairs = zip(results, undisturbed, strict=True)
    differing = {key for mine, calm in pairs for key in calm if mine[key] != calm[key]}
    assert not differing, f"the final {sorted(differing)} differ from an undisturbed run's"
