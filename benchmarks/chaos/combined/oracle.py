"""What must be true of retries, chains, several commands and child jobs. Any breach is an AssertionError.

The expectations are those of docs/slurm.md.
"""

import itertools
import os

from benchmarks.chaos import oracle
from benchmarks.chaos.faults import FAULTS


def name_the_endings(plan, starts, state):
    """Set how each run has ended, from what came after it. `state` is that of the job at its end."""
    for start in starts:
        for run, following in itertools.zip_longest(start.runs, start.runs[1:]):
            code = start.codes.get(run.fold)
            # A requeue shows that a job wanted to come back, but the next link of a chain comes in any case.
            ended_by_slurm = start.is_preempted or run.names & {"time limit", "near the limit"}
            if following and following.fold == run.fold:
                run.ended = "retried"
            elif code == 0:
                run.ended = "completed"
            elif start is starts[-1]:
                run.ended = f"{state}, with exit {code}"
            elif plan["chain"] and code != os.EX_TEMPFAIL and not ended_by_slurm:
                run.ended = f"exit {code}"
            else:
                run.ended = "again"


def check_run_folders(runs):
    """Each command has one run folder, and goes on from its newest checkpoint."""
    resumed = [run for run in runs if run.dir]
    for one, other in itertools.combinations(resumed, 2):
        if one.fold == other.fold:
            assert one.dir == other.dir, f"fold {one.fold} has left {one.dir} for {other.dir}"
        else:
            assert one.dir != other.dir, f"fold {other.fold} has taken the run of fold {one.fold}, {one.dir}"
    for run in resumed:
        assert run.resumed_at == run.saved_before, (
            f"fold {run.fold} resumed at step {run.resumed_at}, but had saved step {run.saved_before}"
        )
        assert run.trained in (None, oracle.STEPS - run.resumed_at), (
            f"fold {run.fold} resumed at step {run.resumed_at}, and then took {run.trained} steps"
        )


def check_runs(plan, starts):
    """Each fault has its usual outcome, except that a retry may have to take the place of the requeue."""
    earlier = []
    for start in starts:
        for number, run in enumerate(start.runs):
            earlier.append(run)
            used = sum(each.fold == run.fold for each in start.runs[:number])
            if run.hits:
                may_retry = FAULTS[run.strikes[0]["fault"]].retried and used < plan["retries"]
                ends = {"retried", "again"} if may_retry else None
                if may_retry and not _may_have_stalled_twice(plan, earlier):
                    ends = {"retried"}
                oracle.check_outcome(run, ends)
            else:
                is_cut_short = start.is_preempted and run.ended == "again"
                assert run.ended == "completed" or is_cut_short, f"an undisturbed run ended as {run.ended!r}"
            assert run.ended != "completed" or run.trained is not None, "an unfinished command looks finished"


def _may_have_stalled_twice(plan, runs):
    """Whether the last run, and one before it, may count as having saved nothing new."""

    def is_in_doubt(run):
        # A crash may come after a periodic save is on the disk, and before the supervisor has heard of it.
        has_crashed = run.hits and not FAULTS[run.strikes[0]["fault"]].saves
        unheard = (plan["options"]["save_every_steps"] or 0) if has_crashed else 0
        return run.saved_after - run.saved_before <= unheard

    own = (run for run in reversed(runs) if run.fold == runs[-1].fold)
    return sum("preemption" not in run.names for run in itertools.takewhile(is_in_doubt, own)) >= 2


def check_starts(plan, starts, requeues, extra_starts):
    """Every start runs its commands, until one has completed. After that, the links of a chain run none."""
    may_skip = is_over = False
    for start in starts:
        name, ran = f"job {start.job}, restart {start.restarts},", {run.fold for run in start.runs}
        if is_over and plan["chain"]:
            assert not ran, f"{name} ran a command after its chain had finished"
        elif is_over:
            assert extra_starts, f"{name} came back after it had completed"
        is_complete = start.codes == dict.fromkeys(range(plan["folds"]), 0)
        if may_skip and not ran:
            assert is_complete, f"{name} was a waiting link of a finished chain, and had {start.codes}"
        else:
            assert ran and ran >= set(start.codes), f"{name} passed over a command, and had {start.codes}"
        may_skip |= is_complete and bool(plan["chain"])
        is_over |= is_complete and not start.is_preempted
    assert is_over or is_complete, "no start has completed all its commands"
    if plan["chain"]:
        assert not requeues, f"a link of a chain has requeued: {requeues}"
    elif not any("pause" in run.names for start in starts for run in start.runs):
        # A killed rank may have had its scontrol under way, but not in a crash that was retried.
        spare = sum("KILL" in run.names and run.ended == "again" for each in starts for run in each.runs)
        assert len(requeues) <= len(starts) - 1 + spare, "a double requeue"


def check_child(job, state, events):
    """`events` are those in the record of the run that the child job has taken."""
    assert (state, job.restarts) == ("COMPLETED", 0), (
        f"the child job {job.id} ended as {state}, with restart count {job.restarts}"
    )
    began = [(event["job"], event["restart"]) for event in events if event["event"] == "start"]
    assert began == [(job.id, 0)], f"the child job {job.id} has a run with the (job, restart) {began}"


def check_results_differ(results):
    """`results` has those of each fold, the children's included."""
    for one, other in itertools.combinations(results, 2):
        assert results[one][0]["weights"] != results[other][0]["weights"], (
            f"fold {other} has the weights of fold {one}"
        )
