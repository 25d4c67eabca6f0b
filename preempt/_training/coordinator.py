"""The ranks as one attempt: how they meet, agree, watch each other, and report a failure."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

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
from preempt._ranks.heartbeat import Liveness, Standing
from preempt._ranks.independent import Independent
from preempt._ranks.peers import Alone, Combine, GroupPeers, StorePeers
from preempt._run.folder import RunFolder
from preempt._run.run import RunInfo
from preempt._training.lifecycle import Lifecycle
from preempt._training.phases import Finished, Joined
from preempt._training.watched_processes import Children
from preempt.errors import ConfigError, PreemptError
from preempt.signals._registry import registry

_MUST_MATCH = ("mode", "sync", "save_every_steps", "keep_every_steps")


class Coordinator:
    """Until `join`, it acts for this rank alone."""

    def __init__(self, lifecycle: Lifecycle, children: Children) -> None:
        self._lifecycle, self._children = lifecycle, children
        self.peers: Peers = Alone()
        self.save_peers: Peers = self.peers
        """Apart from `peers`, since a save may run behind training."""
        self.agreement: Notify | Broadcast | Independent = Broadcast(lifecycle.inbox, self.peers)
        self._had_group = self._agreeing = False
        self._store: store.Store | None = None
        self._event_log: EventLog | None = None
        self._liveness: Liveness | None = None

    def join(self, folder: RunFolder, clock: Callable[[], float]) -> None:
        """Collective: rank 0 takes the run's folder, and the ranks begin to watch each other."""
        life, (rank, size) = self._lifecycle, this_rank.rank_and_size()
        self._had_group = this_rank.is_up()
        self.peers = self.save_peers = GroupPeers() if size > 1 else Alone()
        # Held to the end: the store's server may live in this object, and the user may destroy the group.
        self._store = store.of_group() if size > 1 else None
        self.agreement = Broadcast(life.inbox, self.peers)
        if self._store is not None and group.device_kind() != "cpu":
            self.peers = FirstMeeting(self._store)
        try:
            prefix, first_host = self._open_folder(folder)
            if prefix is not None and self._store is not None:
                self._connect(self._store, prefix, first_host, clock)
            else:
                self.peers = self.save_peers
        except BaseException:
            self.peers = self.save_peers
            folder.close(life.gate.steps, comes_back=False)
            raise
        if life.independent:
            self.save_peers = Alone()
            if self._event_log is None:  # Each rank then goes by its own signals.
                self.agreement = Broadcast(life.inbox, self.save_peers)
        life.post(Joined(rank, size))
        if self._event_log is not None:
            self._event_log.start()
        elif rank == 0 and size > 1 and life.config.sync == "notify":
            log.warning("this process group has no usable store, so the ranks agree with sync=broadcast")

    def _open_folder(self, folder: RunFolder) -> tuple[str | None, str]:
        """Returns the prefix of this attempt's keys, if all ranks have a store, and rank 0's host."""

        def on_rank_0(values: list[Any]) -> dict[str, Any]:
            try:
                _check_alike([value["config"] for value in values])
                run = folder.open(len(values))
            except PreemptError as error:
                return {"error": str(error)}
            # A new prefix each time: the store outlives a guard, and under torchrun the workers too.
            prefix = f"preempt/{os.urandom(6).hex()}" if all(value["store"] for value in values) else None
            return {"run": vars(run), "prefix": prefix, "host": self._lifecycle.host}

        config = {name: getattr(self._lifecycle.config, name) for name in _MUST_MATCH}
        reply = self.exchange("the start", {"store": self._store is not None, "config": config}, on_rank_0)
        if "error" in reply:
            raise PreemptError(reply["error"])
        folder.adopt(RunInfo(**reply["run"]))
        return reply["prefix"], reply["host"]

    def _connect(self, shared: store.Store, prefix: str, host: str, clock: Callable[[], float]) -> None:
        life = self._lifecycle
        # Now rather than after a notice: opening a connection can stall for seconds on a name look-up.
        sender, reader = (store.connect(shared, prefix) for _ in range(2))
        event_log = EventLog(sender, reader, self.peers.rank, self.peers.size, life.post, host)
        peers = StorePeers(event_log, "main")
        liveness = Liveness(
            event_log,
            peers,
            life.gate,
            life.config.peer_timeout_s,
            clock,
            self.own_failure,
            lambda: self._agreeing,
            in_step=not life.independent,
        )
        liveness.introduce()
        self.barrier("the introductions")  # On Gloo, this notices a rank that died before it was watched.
        liveness.start()
        self.peers, self.save_peers = peers, StorePeers(event_log, "save")
        if life.config.sync == "notify":
            self.agreement = Notify(life.gate, life.inbox, event_log, peers, life.remember, self._patience_s)
        elif life.independent:
            self.agreement = Independent(life.gate, life.inbox, event_log, life.remember)
        self._event_log, self._liveness = event_log, liveness

    def use_group_once(self) -> None:
        """Collective: have NCCL set up the default group now, while the device still has free memory.

        Under HSDP or tensor parallelism the script uses only other groups. Our verdict would then be this
        group's first collective, and NCCL would allocate its buffers on a full device.
        """
        if self.peers.size == 1 or self._lifecycle.independent or group.device_kind() == "cpu":
            return
        # A collective on a wrongly guessed device would make the script's own first collective hang.
        if self.exchange("the choice of devices", group.knows_its_device(), all):
            group.broadcast(None)

    def _patience_s(self) -> float:
        """At the gate, for a rank that does not answer. Going on may cost a step, so wait as long as one."""
        return max(min(self._lifecycle.pace.step_s, self._lifecycle.config.peer_timeout_s / 10), waits.gate_s)

    @property
    def independent(self) -> Independent | None:
        return self.agreement if isinstance(self.agreement, Independent) else None

    @property
    def group_destroyed(self) -> bool:
        return self._had_group and not this_rank.is_up()

    def exchange(self, topic: str, value: Any, combine: Combine) -> Any:
        """As `Peers.gather_and_broadcast`. With neither a store nor a group left, each rank acts alone."""
        alone = self.group_destroyed and isinstance(self.peers, GroupPeers)
        return (Alone() if alone else self.peers).gather_and_broadcast(topic, value, combine)

    def verdict(self, scheduled: Notice | None) -> Notice | None:
        """Collective: the notice that all ranks obey at this safe point, if any."""
        self._agreeing = True
        try:
            return self.agreement.verdict(
                f"the safe point after step {self._lifecycle.gate.steps}", scheduled
            )
        finally:
            self._agreeing = False

    def barrier(self, topic: str) -> None:
        self.exchange(topic, None, lambda _: None)

    def meet_to_save(self) -> None:
        """Collective, among the ranks that save together."""
        if not self._lifecycle.independent:
            self.barrier(f"save() after step {self._lifecycle.gate.steps}")

    def late_stop(self) -> Notice | None:
        """Collective, among the same: a stop that one of them has heard of since the verdict."""
        life = self._lifecycle
        return share(self.save_peers if life.independent else self.peers, "the end of a save", life.notice)

    def final_barrier(self, topic: str, finalize: Callable[[], Outcome]) -> Outcome:
        """Collective, and the last one: once all ranks are here, rank 0 finalizes for all."""

        def combine(_values: list[Any]) -> dict[str, Any]:
            return finalize().to_json()

        if isinstance(self.peers, StorePeers):
            return Outcome.from_json(self.peers.gather_and_broadcast(topic, None, combine, last=True))
        return Outcome.from_json(self.exchange(topic, None, combine))

    def close(self) -> None:
        if self._event_log is not None and self._event_log.ended.is_set():
            self._event_log.close(patience_s=1.0 if self._event_log.failure else 10.0)
        self._store = None

    # Failures. Any thread may call these.

    def report(
        self,
        kind: FailureKind | None,
        text: str,
        origin: Origin = Origin.NOTICED,
        *,
        is_a_nodes_fault: bool = False,
    ) -> None:
        """End the job over something seen on this rank. Returns once the job's first failure is known.

        `kind` is None for a broken collective. A roll call then tells a vanished rank from a hung one.
        """
        registry.flush()
        kind = kind or (FailureKind.HUNG if self._liveness else FailureKind.LOST)
        life = self._lifecycle
        node = life.host if is_a_nodes_fault else ""
        failure = Failure(kind, text, life.rank, life.notice, origin, node, is_a_nodes_fault=is_a_nodes_fault)
        if self._liveness is not None and kind in (FailureKind.HUNG, FailureKind.LATE):
            self._liveness.investigate(failure)
        elif self._event_log is not None:
            self._event_log.report(failure, 0.3 if kind is FailureKind.ABORTED else 1.5)
        self._lifecycle.post(failure)  # It is the first only if the ranks have not met, or have parted.

    def check_children(self) -> None:
        life = self._lifecycle
        if not (life.event(Failure) or life.event(Finished)) and (deaths := self._children.deaths()):
            self.report(FailureKind.FAILED, f"{life.name} failed: {deaths}", Origin.CHILD)

    def check(self) -> None:
        """Send a heartbeat, and report a dead child or a silent neighbour. Call it several times a second."""
        if self._event_log is not None and self._event_log.ended.is_set():
            return
        self.check_children()
        if self._event_log and self._liveness and (failure := self._liveness.check()):
            registry.flush()
            # Through the log alone, which knows if that neighbour has only left after the final barrier.
            self._event_log.report(dataclasses.replace(failure, notice=self._lifecycle.notice))

    def standing(self) -> Standing:
        """How this rank compares with its neighbour, in a job that makes no progress."""
        return self._liveness.standing() if self._liveness else Standing()

    def own_failure(self) -> str | None:
        """The error over which this rank has left its group: a `finally` does that before we see it."""
        if not self.group_destroyed or (error := group.error_in_flight()) is None:
            return None
        return f"{self._lifecycle.name} failed: {stacks.summary(error)}"


def _check_alike(configs: list[dict[str, Any]]) -> None:
    for rank, config in enumerate(configs):
        for name, value in config.items():
            if value != configs[0][name]:
                raise ConfigError(
                    f"{name}={value} on rank {rank}, but {configs[0][name]} on rank 0. Make them equal."
                )
