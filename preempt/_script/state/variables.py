"""Takes snapshots of what has changed since a baseline, and makes a resumed script equal to one of them.

This joins the steps in `baseline`, `changes`, `encoding` and `decoding`. It knows nothing of the running
script: each method is given the scopes to work on.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from preempt._base.log import listed, log
from preempt._checkpoint.encoding.packing import Unpackable
from preempt._checkpoint.encoding.safe_pickle import gc_paused
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category
from preempt._script.introspection.scopes import Scope
from preempt._script.state import checksums
from preempt._script.state.baseline import Baseline, ObjectNode
from preempt._script.state.changes import Changes, ObjectChange, is_quick
from preempt._script.state.decoding import Decoding, put_entries
from preempt._script.state.encoding import Encoding
from preempt._script.state.rules import Rules
from preempt._script.state.snapshot import Record, Snapshot, Tag, from_mark, to_mark
from preempt.errors import CheckpointError

Scopes = Mapping[str, Scope]


class Variables:
    """A baseline of the scopes `now`, and the operations on it. Creating it takes the baseline.

    It keeps all objects of the baseline alive until `release`, because `restore` and `undo` need them.

    Args:
        rules: What to leave out.
        now: The scopes to begin from.
        follow_modules: Whether the globals of the user's other Python modules count too.
        **limits: Passed on to `Baseline`.
    """

    def __init__(self, rules: Rules, now: Scopes, *, follow_modules: bool = True, **limits: int) -> None:
        self.baseline = Baseline(rules, **limits)
        self._follows_modules = follow_modules
        self._note_files(now)
        # The search makes many small objects, and the garbage collector would scan them again and again.
        with gc_paused(), rules.searching():
            for scope in now.values():
                self.baseline.add(scope)
            if follow_modules:
                self.baseline.add_used_modules()

    def release(self) -> None:
        """Stop keeping the baseline's objects alive."""
        self.baseline.release()

    def _note_files(self, now: Scopes) -> None:
        self.baseline.add_files(scope.frame for scope in now.values() if scope.frame is not None)

    def _with_modules(self, now: Scopes) -> Scopes:
        """These scopes, and those of the user's other modules."""
        found = dict(now)
        if self._follows_modules:
            for name, scope in self.baseline.modules.items():
                found.setdefault(name, scope)
        return found

    def compare(self, now: Scopes, *, quick: bool = False) -> Changes:
        """What has changed since the baseline."""
        return Changes(self.baseline, self._with_modules(now), quick=quick)

    def capture(self, now: Scopes) -> Encoding:
        """A snapshot of all changes, for a checkpoint. Its tensors share their memory with the script."""
        self._note_files(now)
        with gc_paused(), self.baseline.rules.searching():
            try:
                return Encoding(self.compare(now), may_pack=True)
            except Unpackable:
                return Encoding(self.compare(now))

    def mark(self, now: Scopes) -> bytes:
        """A copy of the small values, for a line that a resumed script passes before it is back."""
        return to_mark(Encoding(self.compare(now, quick=True)).snapshot)

    @gc_paused()
    def restore(self, snapshot: Snapshot, now: Scopes, *, mark: bytes | None = None, last: bool) -> None:
        """Make the scopes equal to the snapshot.

        Args:
            snapshot: From the checkpoint.
            now: The script's scopes.
            mark: If there is one, the small values come from it, and only the large ones from the snapshot.
            last: Whether the script is at the place of the save. Only then do we undo its other changes, and
                report what could not be restored. On its way there, it may not have made everything yet.

        Raises:
            CheckpointError: If a saved object does not fit the script, or cannot be built.
        """
        now = self._with_modules(now)
        earlier = None
        records = snapshot.records
        if mark:
            earlier = from_mark(mark)
            records = self._records_beside(earlier, snapshot)
        if last:
            self._undo_all_but(snapshot, now, quick=False)
        decoding = Decoding(snapshot, self.baseline, now)
        decoding.apply(records)
        if earlier is not None:
            self._undo_all_but(earlier, now, quick=True)
            Decoding(earlier, self.baseline, now).apply(earlier.records)
        if last:
            _report(decoding)

    def _records_beside(self, mark: Snapshot, snapshot: Snapshot) -> list[Record]:
        """The records of the snapshot to apply before the mark.

        A small container, array or generator that the mark does not mention was still as in the baseline at
        that line. The snapshot's later contents must not go into it, since we could not undo that.
        """
        skipped_by_mark = {record[0] for record in mark.records if record[1] == Tag.SKIPPED}
        records = []
        for record in snapshot.records:
            path, tag = record[:2]
            replaces_contents = tag in (Tag.ITEMS, Tag.ORDER, Tag.ARRAY, Tag.GENERATOR)
            if replaces_contents and path not in skipped_by_mark:
                node = self.baseline.node_at(path)
                if node is not None and is_quick(node, self.baseline):
                    continue
            records.append(record)
        return records

    def _undo_all_but(self, snapshot: Snapshot, now: Scopes, *, quick: bool) -> None:
        """Undo the script's changes to everything that the snapshot does not mention.

        A snapshot leaves out what was as in the baseline, but the script may have changed that on its way.
        """
        saved = {self.baseline.node_at(record[0]): record for record in snapshot.records}
        for node, change in self.compare(now, quick=quick).changed.items():
            if node.is_tracked:
                continue
            keep = set()
            if node in saved:
                record = saved[node]
                if record[1] != Tag.ENTRIES:
                    continue  # The record replaces all its contents.
                keep.update(record[2])
            if node.cls is Scope:
                keep |= change.obj.temporaries()
            self.undo(node, change, keep=keep)

    def undo(self, node: ObjectNode, change: ObjectChange, *, keep: Iterable[Any] = ()) -> bool:
        """Put an object back as it was in the baseline, except for the entries in `keep`.

        Returns whether that could be done in full. The baseline has no copy of an array or a list, and an
        entry that has been added is not removed.
        """
        if node.category is Category.GENERATOR:
            checksums.rewind_generator(change.obj, node.checksum)
            return True
        if change.entries is None:
            return False
        keys = {*change.entries, *change.removed}.difference(keep)
        old_values = {}
        for key in keys:
            if key not in node.entries:
                continue
            entry = node.entries[key]
            old = self.baseline.objects[entry] if type(entry) is ObjectNode else entry
            # What is no state stays. The script has made it on its way, and may need it: an open file, say.
            if _is_state(change.entries.get(key)):
                old_values[key] = old
        put_entries(change.obj, old_values)
        return keys <= node.entries.keys()


def refusal(unsavable: Mapping[str, str]) -> str | None:
    """The error for the first object in an `Encoding.unsavable`, or None if that is empty."""
    for name, why in unsavable.items():
        last_name = name.rpartition(".")[2]
        return (
            f"{name} {why}. If you save it yourself or do not need it, set the option ignore={last_name!r}."
        )
    return None


def _is_state(value: Any) -> bool:
    if objects.category_of(value) in objects.UNREADABLE:
        return False
    return not objects.is_a(value, (*objects.DATA, *objects.CODE))


def _report(decoding: Decoding) -> None:
    """Raise for an object that could not be built, and warn of saved variables that have no place."""
    if decoding.incomplete:
        name = decoding.incomplete[0]
        raise CheckpointError(
            f"the loops had made {name}, which holds a file, a lambda or the like, so it cannot be built "
            "from the checkpoint. Make it above the loops. If the results do not depend on it, set the "
            f"option ignore={name.rpartition('.')[2]!r}."
        )
    if decoding.missing:
        log.warning(
            "the checkpoint holds %s, which the script no longer has when its loops start. If you have only "
            "renamed a variable, it now starts afresh.",
            listed(dict.fromkeys(decoding.missing)),
        )
