"""Joining the ranks into one attempt: one folder, one way to agree, and a watch on each other."""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt._lifecycle.attempt import Attempt
from preempt._lifecycle.ending import Ending
from preempt._log import log
from preempt._peers import Peers
from preempt._run import record, run_dir
from preempt._run.run import Run, RunInfo
from preempt.errors import ConfigError, PreemptError
from preempt.notice import Failure
from preempt.sync import group, store
from preempt.sync.agreement import Broadcast, Notify
from preempt.sync.event_log import EventLog
from preempt.sync.liveness import Liveness
from preempt.sync.peers import Alone, GroupPeers, StorePeers

_MUST_MATCH = ("mode", "sync", "save_every_steps")


class Folder:
    """The run's folder and id, also for a guard that is asked before its ranks have met."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._name = run_dir.derived_name(attempt.ordinal)
        self._located = (
            run_dir.locate(attempt.config, attempt.job, self._name) if attempt.config.dir else None
        )
        self._plan: RunInfo | None = None

    def path(self) -> Path:
        attempt = self._attempt
        where = (
            None if attempt.plan else self._located or run_dir.locate(attempt.config, attempt.job, self._name)
        )
        folder = where.dir if where else Path(self.plan().dir)
        if attempt.plan is None:
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def plan(self) -> RunInfo:
        if self._attempt.plan is not None:
            return self._attempt.plan
        shared = store.of_group() if group.is_up() else None
        key = f"preempt/plan/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self._attempt.ordinal}"
        if group.likely_rank() == 0:
            if self._plan is None:
                where = self._where()
                self._plan = RunInfo.read(where, self._attempt.job, record.read(where.dir), None)
            if shared is not None:
                shared.set(key, json.dumps(vars(self._plan)))
        elif self._plan is None:
            try:
                if shared is None:
                    raise RuntimeError
                shared.wait([key], datetime.timedelta(seconds=self._attempt.config.peer_timeout_s))
            except RuntimeError:
                raise PreemptError(
                    "rank 0 picks the run's folder and id, and has not told this rank yet. "
                    "Call guard.resume() first, or enter the guard after init_process_group."
                ) from None
            self._plan = RunInfo(**json.loads(shared.get(key)))
        return self._plan

    def open(self) -> Run:
        """On rank 0: take the folder."""
        attempt, task = self._attempt, group.task()
        if not group.is_up() and task != 0:  # The tasks of one srun each train a model of their own.
            self._name += f"-task{task}"
        return Run(
            self._where(), attempt.job, attempt.size, attempt.host, self._plan.run_id if self._plan else None
        )

    def _where(self) -> run_dir.RunDir:
        config = self._attempt.config
        self._located = (
            self._located or run_dir.locate(config, self._attempt.job, self._name) or run_dir.invent(config)
        )
        return self._located


class Team:
    """Creating one is collective."""

    def __init__(
        self,
        attempt: Attempt,
        folder: Folder,
        on_fault: Callable[[Failure], None],
        clock: Callable[[], float],
    ) -> None:
        self._attempt = attempt
        self.had_group = group.is_up()
        attempt.rank, attempt.size = group.rank_and_size()
        self.run: Run | None = None
        self.event_log: EventLog | None = None
        self.liveness: Liveness | None = None
        self.peers: Peers = GroupPeers() if attempt.size > 1 else Alone()
        self.save_peers: Peers = self.peers
        # Held to the end: the store's server may live in this object, and the user may destroy the group.
        self._store = store.of_group() if attempt.size > 1 else None
        try:
            self._meet(folder, on_fault, clock)
        except BaseException:
            self.close()
            raise
        self.agreement: Notify | Broadcast
        if self.event_log is not None and attempt.config.sync == "notify":
            self.agreement = Notify(attempt.gate, attempt.inbox, self.event_log, self.peers, attempt.hear)
        else:
            self.agreement = Broadcast(attempt.inbox, GroupPeers() if attempt.size > 1 else Alone())
            if attempt.rank == 0 and attempt.size > 1 and attempt.config.sync == "notify":
                log.warning("this process group has no usable store, so the ranks agree with sync=broadcast")
        if self.event_log is not None:
            self.event_log.start()

    @property
    def group_destroyed(self) -> bool:
        return self.had_group and not group.is_up()

    @property
    def can_meet(self) -> bool:
        return not (self.group_destroyed and isinstance(self.peers, GroupPeers))

    def part(self, topic: str, settle: Callable[[], Ending]) -> Ending:
        """Collective, and the last one: once all ranks are here, rank 0 settles the ending for all."""
        if not self.can_meet:
            return settle()

        def judge(_values: list[Any]) -> dict[str, Any]:
            return settle().to_json()

        if isinstance(self.peers, StorePeers):
            return Ending.from_json(self.peers.gather_and_broadcast(topic, None, judge, last=True))
        return Ending.from_json(self.peers.gather_and_broadcast(topic, None, judge))

    def close(self) -> None:
        if self.event_log is not None and self.event_log.ended.is_set():
            self.event_log.close(patience_s=1.0 if self.event_log.fault else 10.0)
        if self.run is not None:
            self.run.close(self._attempt.gate.steps)
        self._store = None

    def _meet(self, folder: Folder, on_fault: Callable[[Failure], None], clock: Callable[[], float]) -> None:
        attempt = self._attempt

        def judge(values: list[Any]) -> dict[str, Any]:
            try:
                _check_alike([value["config"] for value in values])
                self.run = folder.open()
            except PreemptError as error:
                return {"error": str(error)}
            # A new prefix each time: the store outlives a guard, and under torchrun the workers too.
            prefix = f"preempt/{os.urandom(6).hex()}" if all(value["store"] for value in values) else None
            return {"plan": vars(self.run.plan), "prefix": prefix, "host": attempt.host}

        config = dataclasses.asdict(attempt.config)
        mine = {"store": self._store is not None, "config": {name: config[name] for name in _MUST_MATCH}}
        welcome = self.peers.gather_and_broadcast("the start", mine, judge)
        if "error" in welcome:
            raise PreemptError(welcome["error"])
        attempt.plan = RunInfo(**welcome["plan"])
        if welcome["prefix"] is None or self._store is None:
            return
        # Now rather than after a notice: opening a connection can stall for seconds on a name look-up.
        sender, reader = (store.connect(self._store, welcome["prefix"]) for _ in range(2))
        event_log = EventLog(sender, reader, attempt.rank, attempt.size, on_fault)
        event_log.store_holder = f"rank 0 ({welcome['host']})"
        peers = StorePeers(event_log, "main")
        liveness = Liveness(event_log, peers, attempt.gate, attempt.config.peer_timeout_s, clock)
        liveness.introduce()
        group.anyone(False)  # A collective, unlike the store, notices a rank that died before it was watched.
        liveness.start()
        self.event_log, self.liveness, self.peers, self.save_peers = (
            event_log,
            liveness,
            peers,
            StorePeers(event_log, "save"),
        )


def _check_alike(configs: list[dict[str, Any]]) -> None:
    for rank, config in enumerate(configs):
        for name, value in config.items():
            if value != configs[0][name]:
                raise ConfigError(
                    f"{name}={value} on rank {rank}, but {configs[0][name]} on rank 0. Make them equal."
                )
