"""Connects the ranks of one attempt, so that they can exchange values, agree on a stop, and report failures.

The protocols themselves are in `_ranks/`. This module picks the ones that fit the job, and gives the other
parts of the attempt one place to call.

The ranks have two ways to talk: the collectives of the process group, and its key-value store. We prefer the
store, because any thread can use it, and a wait on it ends when a rank fails. The ranks keep one ordered log
of events there. If the group has no usable store, everything goes through collectives.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from preempt._base import stacks, this_rank
from preempt._base.log import log
from preempt._base.notice import Failure, FailureKind, Notice, Origin
from preempt._base.outcome import Outcome
from preempt._base.peers import Peers
from preempt._base.waits import waits
from preempt._ranks import group, store
from preempt._ranks.agreement import Broadcast, Notify, share
from preempt._ranks.event_log import EventLog
from preempt._ranks.first_meeting import FirstMeeting
from preempt._ranks.heartbeat import HeartbeatWatch, RankWait
from preempt._ranks.independent import Independent
from preempt._ranks.peers import Alone, Combine, GroupPeers, StorePeers
from preempt._run.folder import RunFolder
from preempt._run.run import RunInfo
from preempt._training.phases import Finished, Joined
from preempt._training.state import AttemptState
from preempt._training.watched_processes import WatchedProcesses
from preempt.errors import ConfigError, PreemptError
from preempt.signals._registry import registry

_OPTIONS_THAT_MUST_MATCH = ("mode", "sync", "save_every_steps", "keep_every_steps")
"""Ranks that differed in one of these would not make the same collective calls."""


class _StoreAddress(NamedTuple):
    """Where the ranks of this attempt find each other in the store."""

    prefix: str | None
    """The start of all their keys. It is None if some rank has no store."""
    host: str
    """The host of rank 0, where the store is."""


class RankCoordinator:
    """This rank's connection to the others. Until `join` is called, it acts for this rank alone."""

    def __init__(self, state: AttemptState, children: WatchedProcesses) -> None:
        self._state = state
        self._children = children
        self.peers: Peers = Alone()
        """Carries the exchanges of the training thread."""
        self.save_peers: Peers = self.peers
        """Carries the exchanges of a save. It is separate from `peers`, as a save may run behind training."""
        self.agreement: Notify | Broadcast | Independent = Broadcast(state.inbox, self.peers)
        """The protocol by which the ranks agree on a notice. The option `sync` chooses it."""
        self._had_group = False
        self._is_agreeing = False
        """Whether the training thread is at a safe point, in `agree_on_notice`."""
        self._store: store.Store | None = None
        self._event_log: EventLog | None = None
        self._liveness: HeartbeatWatch | None = None
        """The heartbeats. Like the event log, they exist only for several ranks that have a store."""

    # The first meeting.

    def join(self, folder: RunFolder) -> None:
        """Collective: rank 0 opens the run's folder, and the ranks begin to watch each other."""
        state = self._state
        rank, size = this_rank.rank_and_size()
        self._had_group = this_rank.is_up()
        group_peers: Peers = GroupPeers() if size > 1 else Alone()
        self.peers = self.save_peers = group_peers
        # We hold this to the end. The store's server may live in it, and the script may destroy the group.
        self._store = store.of_group() if size > 1 else None
        self.agreement = Broadcast(state.inbox, group_peers)
        if self._store is not None and group.device_kind() != "cpu":
            # A collective would need this rank's device, and no tensor has shown us yet which that is.
            self.peers = FirstMeeting(self._store)
        try:
            address = self._open_folder(folder)
            if address.prefix is not None and self._store is not None:
                self._connect_through_store(self._store, address.prefix, address.host)
            else:
                self.peers = group_peers
        except BaseException:
            self.peers = self.save_peers
            folder.close(state.gate.steps, comes_back=False)
            raise
        if state.is_independent:
            self.save_peers = Alone()
            if self._event_log is None:  # The ranks cannot tell each other, so each obeys its own signals.
                self.agreement = Broadcast(state.inbox, self.save_peers)
        state.post(Joined(rank, size))
        if self._event_log is not None:
            self._event_log.start()
            return
        wanted_the_store = size > 1 and state.config.sync == "notify"
        if wanted_the_store and rank == 0:
            log.warning("this process group has no usable store, so the ranks agree with sync=broadcast")

    def _open_folder(self, folder: RunFolder) -> _StoreAddress:
        """Collective: rank 0 checks the ranks' options and opens the folder. All ranks learn the result."""

        def on_rank_0(ranks: list[Any]) -> dict[str, Any]:
            try:
                _check_same_options([rank["config"] for rank in ranks])
                run = folder.open(len(ranks))
            except PreemptError as error:
                return {"error": str(error)}
            prefix = None
            if all(rank["store"] for rank in ranks):
                # The prefix is new each time. The store outlives a guard, and under torchrun the workers too.
                prefix = f"preempt/{os.urandom(6).hex()}"
            return {"run": vars(run), "prefix": prefix, "host": self._state.host}

        options = {name: getattr(self._state.config, name) for name in _OPTIONS_THAT_MUST_MATCH}
        reply = self.exchange("the start", {"store": self._store is not None, "config": options}, on_rank_0)
        if "error" in reply:
            raise PreemptError(reply["error"])
        folder.adopt(RunInfo(**reply["run"]))
        return _StoreAddress(reply["prefix"], reply["host"])

    def _connect_through_store(self, group_store: store.Store, prefix: str, store_host: str) -> None:
        """Collective: set up the event log and the heartbeats, and use the store for all later exchanges."""
        state = self._state
        # We connect now and not after a notice, because a connection can stall for seconds on a name look-up.
        sender = store.connect(group_store, prefix)
        reader = store.connect(group_store, prefix)
        event_log = EventLog(sender, reader, self.peers.rank, self.peers.size, state.post, store_host)
        peers = StorePeers(event_log, "main")
        liveness = HeartbeatWatch(
            event_log,
            peers,
            state.gate,
            state.config.peer_timeout_s,
            state.clock.now,
            self.describe_own_error,
            lambda: self._is_agreeing,
            in_step=not state.is_independent,
        )
        liveness.introduce()
        self._barrier("the introductions")  # On Gloo, this notices a rank that died before it was watched.
        liveness.start()
        self.peers = peers
        self.save_peers = StorePeers(event_log, "save")
        if state.config.sync == "notify":
            self.agreement = Notify(
                state.gate, state.inbox, event_log, peers, state.remember, self._patience_s
            )
        elif state.is_independent:
            self.agreement = Independent(state.gate, state.inbox, event_log, state.remember)
        self._event_log = event_log
        self._liveness = liveness

    def _patience_s(self) -> float:
        """Return how long a rank waits at the gate for one that does not answer, before it goes on.

        Going on may cost one more step before the stop, so it pays to wait for about as long as a step takes.
        """
        step_s = min(self._state.pace.step_s, self._state.config.peer_timeout_s / 10)
        return max(step_s, waits.gate_s)

    def warm_up_default_group(self) -> None:
        """Collective: have NCCL set up the default group now, while the device still has free memory.

        Under HSDP or tensor parallelism the script uses only other groups. Our agreement on a stop would then
        be this group's first collective, and NCCL would have to allocate its buffers on a full device.
        """
        if self.peers.size == 1 or self._state.is_independent:
            return
        if group.device_kind() == "cpu":
            return
        # A collective on a wrongly guessed device would make the script's own first collective hang.
        if self.exchange("the choice of devices", group.knows_its_device(), all):
            group.broadcast(None)

    # Exchanges. They are for the training thread.

    @property
    def independent_ranks(self) -> Independent | None:
        """The link between independent ranks. It is None in other jobs, and in those that have no store."""
        return self.agreement if isinstance(self.agreement, Independent) else None

    @property
    def is_group_destroyed(self) -> bool:
        """Whether the script has called `destroy_process_group` since the ranks met."""
        return self._had_group and not this_rank.is_up()

    def exchange(self, topic: str, value: Any, combine: Combine) -> Any:
        """Collective: send `value` to rank 0, which calls `combine` on all values. Return its result.

        Values and results must be JSON. All ranks must give the same `topic`, or they get `OutOfStep`.
        """
        peers = self.peers
        if self.is_group_destroyed and isinstance(peers, GroupPeers):
            peers = Alone()  # There is neither a store nor a group left, so each rank acts alone.
        return peers.gather_and_broadcast(topic, value, combine)

    def _barrier(self, topic: str) -> None:
        self.exchange(topic, None, lambda _: None)

    def agree_on_notice(self, scheduled: Notice | None) -> Notice | None:
        """Collective: return the notice that all ranks obey at this safe point, if there is one.

        `scheduled` is a notice that every rank has without being told, such as that of `save_every_steps`.
        """
        self._is_agreeing = True
        try:
            return self.agreement.verdict(f"the safe point after step {self._state.gate.steps}", scheduled)
        finally:
            self._is_agreeing = False

    def meet_to_save(self) -> None:
        """Collective: wait for the ranks that save together with this one."""
        if not self._state.is_independent:
            self._barrier(f"save() after step {self._state.gate.steps}")

    def share_late_stop(self) -> Notice | None:
        """Collective, among the ranks that save together: return a stop that came during their save."""
        peers = self.save_peers if self._state.is_independent else self.peers
        return share(peers, "the end of a save", self._state.strongest_stop)

    def final_barrier(self, topic: str, finalize: Callable[[], Outcome]) -> Outcome:
        """The last collective. When all ranks are here, rank 0 calls `finalize`. All ranks get its result."""

        def on_rank_0(_values: list[Any]) -> dict[str, Any]:
            return finalize().to_json()

        if isinstance(self.peers, StorePeers):
            # This ends the event log, so that a rank that exits now is not taken for dead.
            reply = self.peers.gather_and_broadcast(topic, None, on_rank_0, last=True)
        else:
            reply = self.exchange(topic, None, on_rank_0)
        return Outcome.from_json(reply)

    def close(self) -> None:
        """Let go of the store. After a failure we wait only briefly for the other ranks."""
        event_log = self._event_log
        if event_log is not None and event_log.ended.is_set():
            event_log.close(patience_s=1.0 if event_log.failure else 10.0)
        self._store = None

    # Failures. Any thread may call these methods.

    def report_failure(
        self,
        kind: FailureKind | None,
        text: str,
        origin: Origin = Origin.NOTICED,
        *,
        is_a_nodes_fault: bool = False,
    ) -> None:
        """Tell all ranks of a failure that this rank has seen. Return once the job's first failure is known.

        `kind` is None for a collective that has raised. We then ask every rank to answer, which shows
        whether one of them has vanished or all are alive and the job hangs.
        """
        registry.flush()  # A signal that came before the failure must count as earlier.
        state = self._state
        if kind is None:
            kind = FailureKind.LOST if self._liveness is None else FailureKind.HUNG
        node = state.host if is_a_nodes_fault else ""
        failure = Failure(
            kind, text, state.rank, state.strongest_stop, origin, node, is_a_nodes_fault=is_a_nodes_fault
        )
        if self._liveness is not None and kind in (FailureKind.HUNG, FailureKind.LATE):
            self._liveness.investigate(failure)
        elif self._event_log is not None:
            patience_s = 0.3 if kind is FailureKind.ABORTED else 1.5
            self._event_log.report(failure, patience_s)
        # The event log has normally posted the first failure by now, and this one is then dropped. It counts
        # only if the ranks have not met, or have parted already.
        state.post(failure)

    def check_children(self) -> None:
        """Report a failure if a child that was given to `guard.watch` has died before the end of training."""
        state = self._state
        if state.has_seen(Failure) or state.has_seen(Finished):
            return
        deaths = self._children.describe_deaths()
        if deaths:
            self.report_failure(FailureKind.FAILED, f"{state.rank_name} failed: {deaths}", Origin.CHILD)

    def check_liveness(self) -> None:
        """Send a heartbeat, and report a dead child or a silent neighbour. The watchdog calls this."""
        if self._event_log is not None and self._event_log.ended.is_set():
            return
        self.check_children()
        if self._event_log is None or self._liveness is None:
            return
        failure = self._liveness.check()
        if failure is not None:
            registry.flush()
            # We leave it to the event log to post this failure. Only the log knows whether the neighbour has
            # simply left, after the final barrier.
            self._event_log.report(dataclasses.replace(failure, notice=self._state.strongest_stop))

    def compare_with_neighbour(self) -> RankWait:
        """In a job that stands still: return whether this rank waits for the next one, or the reverse."""
        if self._liveness is None:
            return RankWait()
        return self._liveness.standing()

    def describe_own_error(self) -> str | None:
        """Describe the exception because of which this rank has destroyed its process group, if there is one.

        A `finally` clause of the script's destroys the group before the exception reaches the guard. The
        other ranks then see a broken collective, and this text tells them the real reason.
        """
        if not self.is_group_destroyed:
            return None
        error = group.error_in_flight()
        if error is None:
            return None
        return f"{self._state.rank_name} failed: {stacks.summary(error)}"


def first_true_of_each(rows: list[list[Any]]) -> list[Any]:
    """Combine one list of values from each rank: take the first true value in each column, or else None."""
    combined: list[Any] = []
    for column in zip(*rows, strict=True):
        true_values = [value for value in column if value]
        combined.append(true_values[0] if true_values else None)
    return combined


def _check_same_options(options_of_ranks: list[dict[str, Any]]) -> None:
    """Raise `ConfigError` if some rank has another value for an option than rank 0."""
    on_rank_0 = options_of_ranks[0]
    for rank, options in enumerate(options_of_ranks):
        for name, value in options.items():
            if value != on_rank_0[name]:
                raise ConfigError(
                    f"{name}={value} on rank {rank}, but {on_rank_0[name]} on rank 0. The ranks could not "
                    "agree on when to save or stop. Give all of them the same value."
                )
