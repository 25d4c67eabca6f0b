"""An agreed stop, from its safe point to the end of the guard's block."""

from __future__ import annotations

import signal
from typing import Any

from preempt._lifecycle.attempt import Attempt, on_stop
from preempt._lifecycle.ending import Ending
from preempt._lifecycle.team import Team
from preempt._log import log
from preempt.errors import Preempted
from preempt.notice import Cause, Notice, merge
from preempt.slurm.job import BEING_KILLED


class Stop:
    """Made on every rank at the same safe point, with the same notice."""

    def __init__(self, attempt: Attempt, team: Team, notice: Notice) -> None:
        self._attempt = attempt
        self._team = team
        self._notice = notice
        self.step = attempt.gate.steps
        self.decided: Ending | None = None
        attempt.hear(notice)
        facts = {"cause": notice.cause, "what": notice.what, "rank": notice.rank, "host": notice.host}
        attempt.record("stop", step=self.step, notice_at=notice.at, **facts)
        if attempt.size == 1:
            log.info("%s; stopping after step %d", notice.what, self.step)
        elif attempt.rank == 0:
            source = f"{notice.what} on rank {notice.rank} ({notice.host})"
            log.info("%s; all %d ranks stop after step %d", source, attempt.size, self.step)

    def decide(self) -> Ending:
        """Collective the first time: rank 0 asks Slurm, and all ranks learn the exit code."""
        if self.decided is None:
            for hook in on_stop:
                hook(self._attempt)
            mine = (self._attempt.notice or self._notice).to_json()
            team = self._team
            ruling = (
                team.peers.gather_and_broadcast("the stop", mine, self._judge)
                if team.can_meet
                else self._judge([mine])
            )
            self.decided = Ending.from_json(ruling)
        return self.decided

    def leave(self) -> Ending:
        """Collective, once the block is left: requeue, when all ranks' `finally` clauses have run."""
        decided = self.decide()
        return self._team.part("the exit after a stop", lambda: self._attempt.settle(lambda: decided))

    def exception(self, ending: Ending) -> Preempted:
        notice = ending.case.notice or self._notice
        assert notice.cause is not None
        # With signal=TERM, the signal was a warning only if the job is still running.
        terminated = ending.standing in BEING_KILLED and notice.what == signal.SIGTERM.name
        cause = Cause.TERMINATED if terminated else notice.cause
        return Preempted(ending.code, self.step, self._attempt.checkpoint, cause)

    def _judge(self, notices: list[Any]) -> dict[str, Any]:
        """Stops that came during the save count too: a Ctrl-C, say, after a warning."""
        return self._attempt.conclude(merge(map(Notice.from_json, notices))).to_json()
