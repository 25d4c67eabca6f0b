"""Takes snapshots of what has changed since a baseline, and makes a resumed script equal to one of them."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from preempt._base.log import log
from preempt._checkpoint.kinds import listed
from preempt._checkpoint.packing import Unpackable
from preempt._checkpoint.pickles import SafeUnpickler, gc_paused
from preempt._script import changes, fingerprints, objects
from preempt._script.baseline import Baseline, ObjectNode
from preempt._script.changes import Changes
from preempt._script.decoding import Decoding, put_entries
from preempt._script.encoding import Encoding, Snapshot, Tag
from preempt._script.objects import Category
from preempt._script.rules import Rules
from preempt._script.scopes import Scope
from preempt.errors import CheckpointError

Scopes = Mapping[str, Scope]


class Variables:
    """Making one takes the baseline. It keeps all objects alive until `let_go`, and `restore` needs them.

    With `follow_modules`, the globals of the user's other modules count too.
    """

    def __init__(self, rules: Rules, now: Scopes, *, follow_modules: bool = True, **limits: int) -> None:
        self.baseline = baseline = Baseline(rules, **limits)
        self._follows_modules = follow_modules
        baseline.add_files(scope.frame for scope in now.values() if scope.frame is not None)
        with gc_paused(), rules.looking():
            for scope in now.values():
                baseline.add(scope)
            if follow_modules:
                baseline.add_used_modules()

    def let_go(self) -> None:
        self.baseline.let_go()

    def _all(self, now: Scopes) -> Scopes:
        others = self.baseline.modules.items() if self._follows_modules else ()
        return {**now, **{name: scope for name, scope in others if name not in now}}

    def compare(self, now: Scopes, *, quick: bool = False) -> Changes:
        return Changes(self.baseline, self._all(now), quick=quick)

    def capture(self, now: Scopes) -> Encoding:
        self.baseline.add_files(scope.frame for scope in now.values() if scope.frame is not None)
        with gc_paused(), self.baseline.rules.looking():
            try:
                return Encoding(self.compare(now), may_pack=True)
            except Unpackable:
                return Encoding(self.compare(now))

    def mark(self, now: Scopes) -> bytes:
        """A copy of the small values, for a line that a resumed script passes before it is back."""
        snapshot = Encoding(self.compare(now, quick=True)).snapshot
        return pack((snapshot.records, snapshot.rows))

    @gc_paused()
    def restore(self, snapshot: Snapshot, now: Scopes, *, mark: bytes | None = None, last: bool) -> None:
        """The small values come from the `mark`, if there is one. Only the `last` time must all be there."""
        now = self._all(now)
        earlier = Snapshot(*unpack(mark)) if mark else None
        records = snapshot.records
        if earlier is not None:
            skipped = {record[0] for record in earlier.records if record[1] == Tag.SKIPPED}
            records = [each for each in records if each[0] in skipped or not self._is_in_marks(each)]
        if last:
            self._undo_all_but(snapshot, now, quick=False)
        decoding = Decoding(snapshot, self.baseline, now)
        decoding.apply(records)
        if earlier is not None:
            self._undo_all_but(earlier, now, quick=True)
            Decoding(earlier, self.baseline, now).apply(earlier.records)
        if last:
            _report(decoding)

    def _is_in_marks(self, record: tuple[Any, ...]) -> bool:
        """Whether a mark that lacks this object means that it was as in the baseline, for good."""
        node = self.baseline.node_at(record[0])
        is_whole = record[1] in (Tag.ITEMS, Tag.ORDER, Tag.ARRAY, Tag.GENERATOR)
        return is_whole and node is not None and changes.is_quick(node, self.baseline)

    def _undo_all_but(self, snapshot: Snapshot, now: Scopes, *, quick: bool) -> None:
        """A snapshot leaves out what was as in the baseline, and the script may have changed that since."""
        saved = {self.baseline.node_at(record[0]): record for record in snapshot.records}
        for node, change in self.compare(now, quick=quick).changed.items():
            record = saved.get(node)
            if node.is_held or (record is not None and record[1] != Tag.ENTRIES):
                continue
            temporaries = change.obj.temporaries() if node.cls is Scope else ()
            self.undo(node, change, keep={*(record[2] if record else ()), *temporaries})

    def undo(self, node: ObjectNode, change: changes.ObjectChange, *, keep: Iterable[Any] = ()) -> bool:
        """Put an object back as it was in the baseline. Returns whether that could be done in full."""
        if node.category is Category.GENERATOR:
            fingerprints.rewind_generator(change.obj, node.fingerprint)
            return True
        if change.entries is None:
            return False
        keys = {*change.entries, *change.removed}.difference(keep)
        before = {key: node.entries[key] for key in keys if key in node.entries}
        for key, entry in before.items():
            before[key] = self.baseline.objects[entry] if type(entry) is ObjectNode else entry
        # The script has made these on its way, and may need them: a file that it has opened, say.
        made = [key for key in before if not _is_state(change.entries.get(key))]
        put_entries(change.obj, {key: value for key, value in before.items() if key not in made})
        return len(before) == len(keys)


def refusal(unsavable: Mapping[str, str]) -> str | None:
    for name, why in unsavable.items():
        last = name.rpartition(".")[2]
        return f"{name} {why}. If you save it yourself or do not need it, set the option ignore={last!r}."
    return None


def _is_state(value: Any) -> bool:
    is_machinery = objects.category_of(value) in (Category.HANDLE, Category.ITERATOR, Category.OPAQUE)
    return not (is_machinery or objects.is_a(value, (*objects.DATA, *objects.CODE)))


def _report(decoding: Decoding) -> None:
    if decoding.incomplete:
        name = decoding.incomplete[0]
        raise CheckpointError(
            f"the loops had made {name}, which holds a file, a lambda or the like, so it cannot be built "
            "from the checkpoint. Make it above the loops. If the results do not depend on it, set the "
            f"option ignore={name.rpartition('.')[2]!r}."
        )
    if decoding.homeless:
        log.warning(
            "the checkpoint holds %s, which the script no longer has when its loops start. If you have only "
            "renamed a variable, it now starts afresh.",
            listed(dict.fromkeys(decoding.homeless)),
        )


def pack(plain: Any) -> bytes:
    """Only for atoms, tuples, lists and dicts. torch's own safe loader is a hundred times slower on them."""
    return pickle.dumps(plain, protocol=4)


def unpack(data: bytes) -> Any:
    return SafeUnpickler(data, {}).load()


def to_state(snapshot: Snapshot, notes: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint. The keys are part of its format."""
    fields = {"records": snapshot.records, "rows": snapshot.rows, "packed_tensors": snapshot.packed_tensors}
    plain = torch.frombuffer(bytearray(pack({**fields, "notes": notes})), dtype=torch.uint8)
    return {"plain": plain, "tensors": snapshot.tensors, "packed": snapshot.packed}


def from_state(state: dict[str, Any]) -> tuple[Snapshot, dict[str, Any]]:
    """Format 1 has nothing packed."""
    plain = unpack(state["plain"].numpy().tobytes())
    packed = state.get("packed"), plain.get("packed_tensors")
    return Snapshot(plain["records"], plain["rows"], state["tensors"], *packed), plain["notes"]
