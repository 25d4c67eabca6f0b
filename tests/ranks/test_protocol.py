"""Agreement under every kind of interleaving: the real gate, link, meetings and `step()`, on a real store."""

import dataclasses
import inspect
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import HashStore

from preempt import Guard
from preempt._base.notice import Cause, Failure, FailureKind, Notice
from preempt._ranks import agreement, event_log, gate, peers
from tests.ranks.interleave import Condition, Scheduler

STEPS = 5
GATE_S = 7.0
STOP, SAVE = Notice(Cause.WARNING, "stop"), Notice(None, "save")


@dataclasses.dataclass
class Scenario:
    size: int
    coupled: bool
    """Each step has a collective, as with DDP. Without one, ranks drift apart freely."""
    notices: list
    """(rank, step, notice, source). The source is the step itself, the save after it, or a thread."""
    leaver: tuple | None
    seed: int
    keeps_gil: frozenset = frozenset()
    """Ranks whose threads all stand still while they wait in a step's collective, as in a kernel launch."""
    impatient: bool = False
    """A wait at the gate may time out at any moment, and not only once nothing else can happen."""


@st.composite
def scenarios(draw):
    size = draw(st.integers(2, 4))
    place = st.integers(0, size - 1), st.integers(1, STEPS)
    notice = st.tuples(*place, st.sampled_from([STOP, SAVE]), st.sampled_from(["step", "save", "thread"]))
    leaver = st.sampled_from([None, None, None, draw(st.tuples(*place))])
    return Scenario(
        size,
        draw(st.booleans()),
        draw(st.lists(notice, min_size=1, max_size=4)),
        draw(leaver),
        draw(st.integers(0, 2**32)),
        draw(st.sampled_from([frozenset(), draw(st.frozensets(st.integers(0, size - 1), min_size=1))])),
        draw(st.sampled_from([False, False, True])),
    )


class Stopped(Exception):
    pass


class Rank:
    """Stands where the lifecycle does. It is also what the real `Guard.step` takes for its guard."""

    def __init__(self, number, world, modules):
        self.number, self.world, self.scheduler = number, world, world.scheduler
        self._gate = modules["gate"].Gate()
        self.inbox = modules["agreement"].Inbox(self._gate)
        self.event_log = event_log.EventLog(
            world.store, world.store, number, world.scenario.size, lambda _: None
        )
        self.event_log.changed = Condition(self.scheduler, GATE_S, at_any_moment=world.scenario.impatient)
        self.event_log.who = "rank {}".format
        self.peers = peers.StorePeers(self.event_log, "main")
        self.agreement = modules["agreement"].Notify(
            self._gate, self.inbox, self.event_log, self.peers, lambda _: None, lambda: GATE_S
        )
        self.in_step, self.verdicts, self.outcome, self.stop_due_by = 0, [], None, None
        self.holds_gil = False
        self.scheduler.add(f"train {number}", self.train)
        for work in (self.listen, self.send):
            self.scheduler.add(f"{work.__name__} {number}", work, unless=lambda: self.holds_gil)

    def _open_attempt(self, _what):
        return self

    def give(self, source):
        for rank, step, notice, via in self.world.scenario.notices:
            if (rank, step, via) == (self.number, self.in_step, source):
                self.put(notice, next_point=step + (source == "save"))

    def put(self, notice, next_point=None):
        self.inbox.put(notice)
        if notice.cause and self.stop_due_by is None:
            self.stop_due_by = next_point or self._gate.steps + 1

    def train(self):
        scenario, ranks = self.world.scenario, self.world.ranks
        try:
            for self.in_step in range(1, STEPS + 1):
                self.give("step")
                if scenario.leaver == (self.number, self.in_step):
                    self.event_log.post_failure(Failure(FailureKind.FAILED, "left"))
                    raise event_log.WaitAborted
                if scenario.coupled:
                    # Only the collective's timeout would free it from a rank that has left.
                    self.holds_gil = self.number in scenario.keeps_gil and scenario.leaver is None
                    self.scheduler.wait_until(
                        lambda: self.event_log.failure or all(r.in_step >= self.in_step for r in ranks)
                    )
                    if self.holds_gil:  # Python then hands it to a thread that has been asking for it.
                        self.holds_gil = False
                        self.scheduler.wait_until(
                            lambda: self._gate.limit == 0 or not self.has_unread_event()
                        )
                    self.event_log.raise_if_failed()
                Guard.step(self)
            self.outcome = "finished"
        except Stopped:
            self.outcome = "stopped"
        except event_log.WaitAborted:
            self.outcome = "failure"
            return
        try:
            self.peers.gather_and_broadcast(
                f"{self.outcome} at {self._gate.steps}", None, lambda _: None, last=True
            )
        except event_log.WaitAborted:
            self.outcome = "failure"

    def after_step(self):
        verdict = self.agreement.verdict(f"step {self._gate.steps}", None)
        if verdict is not None:
            self.verdicts.append((self._gate.steps, verdict.what))
            if verdict.cause:
                raise Stopped
            self.give("save")
            self.peers.gather_and_broadcast("commit", None, lambda _: None)
        self._gate.reopen(gate.NEVER, lambda: self.agreement.busy)

    def has_unread_event(self):
        return self.world.store.check([f"log/{self.event_log.cursor}"])

    def listen(self):
        while True:
            self.scheduler.wait_until(self.has_unread_event)
            if not self.event_log.read_one():
                return

    def send(self):
        while True:
            self.scheduler.wait_until(
                lambda: not self.event_log._jobs.empty() or self.event_log.ended.is_set()
            )
            if self.event_log.ended.is_set():
                return
            self.event_log._jobs.get()()


def run(scenario, modules):
    files = {agreement.__file__, gate.__file__, peers.__file__}
    functions = {
        f.__code__
        for f in (
            Guard.step,
            event_log.EventLog.post,
            event_log.EventLog.read_one,
            event_log.EventLog.wait_up_to,
        )
    }
    scheduler = Scheduler(scenario.seed, lambda code: code.co_filename in files or code in functions)
    world = types.SimpleNamespace(scenario=scenario, scheduler=scheduler, store=HashStore())
    world.ranks = ranks = [Rank(number, world, modules) for number in range(scenario.size)]
    for number, step, notice, source in scenario.notices:
        if source == "thread":

            def interrupt(rank=ranks[number], step=step, notice=notice):
                scheduler.wait_until(lambda: rank.in_step >= step or rank.outcome)
                rank.put(notice)

            scheduler.add("thread", interrupt)

    def poll(_seconds):
        key = f"main/{ranks[0].peers.meetings}/count"
        scheduler.wait_until(lambda: ranks[0].event_log.failure or world.store.add(key, 0) == scenario.size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peers, "time", types.SimpleNamespace(sleep=poll, monotonic=lambda: 0))
        scheduler.run()
    return world


def check(scenario, modules):
    world = run(scenario, modules)
    ranks, scheduler = world.ranks, world.scheduler
    (outcome,) = {rank.outcome for rank in ranks}
    longest = max((rank.verdicts for rank in ranks), key=len)
    if outcome == "failure":
        assert scenario.leaver is not None
        assert all(rank.verdicts == longest[: len(rank.verdicts)] for rank in ranks)
        return
    assert all(rank.verdicts == longest for rank in ranks)
    if scenario.impatient or (scenario.keeps_gil and scenario.coupled):
        return
    # Only a rank that keeps the GIL may need the timeout. Else it would hide a lost wake-up.
    assert scheduler.timeouts == 0
    # With a collective in each step, a stop lands on the step in flight or the next.
    due_by = min((rank.stop_due_by + 1 for rank in ranks if rank.stop_due_by), default=STEPS + 1)
    if scenario.coupled and due_by <= STEPS:
        assert outcome == "stopped" and longest[-1][0] <= due_by
    # One that all ranks have had, as from Slurm, costs no step beyond the one in flight.
    if (latest := max(rank.stop_due_by or STEPS + 1 for rank in ranks)) <= STEPS:
        assert outcome == "stopped" and longest[-1][0] <= latest


REAL = {"agreement": agreement, "gate": gate}


@settings(max_examples=250, deadline=None, database=None, print_blob=True)
@given(scenarios())
def test_all_ranks_hold_the_same_verdicts_at_the_same_steps(scenario):
    check(scenario, REAL)


@pytest.mark.parametrize("coupled", [True, False])
def test_a_stop_that_reaches_every_rank_lands_on_the_step_in_flight(coupled):
    for seed in range(150):
        check(Scenario(2, coupled, [(rank, 2, STOP, "step") for rank in range(2)], None, seed), REAL)


def test_a_rank_that_keeps_the_gil_behind_a_collective_delays_a_stop_by_a_step_or_two():
    timeouts = 0
    for seed in range(150):
        world = run(Scenario(2, True, [(0, 1, STOP, "step")], None, seed, frozenset({1})), REAL)
        assert {(rank.outcome, *rank.verdicts) for rank in world.ranks} in (
            {("stopped", (step, "stop"))} for step in (1, 2, 3)
        )
        timeouts += world.scheduler.timeouts
    assert timeouts > 0


@pytest.mark.parametrize(
    ("module", "right", "wrong"),
    [
        ("agreement", "max(self._gate.close(), self._passed)", "self._gate.point"),
        ("agreement", "point = passed + 1", "point = passed"),
        ("agreement", "self._passed = point", "pass"),
        ("gate", "self._closed_at = []", "pass"),
        ("agreement", "target = max(point for", "target = min(point for"),
        ("agreement", "is_undecided = self._round_open or ", "is_undecided = "),
        ("agreement", " and point > self._going_on_from:", ":"),
        ("agreement", 'max(event["point"], self._going_on_from + 1)', 'event["point"]'),
        (
            "gate",
            "self.limit = limit",
            "was = busy()\n        busy = lambda: was\n        self.limit = limit",
        ),
    ],
    ids=[
        "gate left open",
        "a passed point",
        "a point let through",
        "an old closing",
        "the lowest wins",
        "no wait at the gate",
        "no way past a rank with the GIL",
        "a target that was passed",
        "look before opening",
    ],
)
@pytest.mark.soak
def test_the_check_fails_when_the_gate_is_broken(module, right, wrong):
    source = inspect.getsource(REAL[module])
    assert source.count(right) == 1
    broken = types.ModuleType(module)
    exec(compile(source.replace(right, wrong), REAL[module].__file__, "exec"), vars(broken))
    with pytest.raises((AssertionError, ValueError, peers.OutOfStep)):
        for seed in range(3000):
            rank, step = seed % 3 % 2, seed % 5 % 3 + 1
            notices = [(1 - rank, 1, SAVE, "thread")] * (seed % 7 % 2) + [(rank, step, STOP, "thread")]
            keeps_gil = frozenset({1} if seed % 11 == 0 else ())
            scenario = Scenario(2, seed % 2 == 0, notices, None, seed, keeps_gil, impatient=seed % 13 == 0)
            check(scenario, {**REAL, module: broken})
