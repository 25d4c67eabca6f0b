"""The format in which a checkpoint holds the script's changes. `encoding` writes it, and `decoding` reads it.

A snapshot holds nothing but plain values and tensors, so loading one cannot run code. It has three levels:

- A *record* says how one object of the baseline has changed. It is a tuple of the object's path, a `Tag`, and
  the fields of that tag.
- A *value* is what a record puts into a variable, an attribute or an item. It is an atom (a number, a text or
  None), or a tuple that begins with a `Tag`.
- A *row* describes an object that the script has made after the baseline. It also begins with a `Tag`.

A value names an object of the baseline by its path, and a newer object by the number of its row. So two
variables that shared an object do so again after a resume, and an object may hold itself.

A row for each item of a replay buffer would be too slow. So the items of all long containers are *packed*
into one pickle, if they are plain data and none of them belongs to the baseline. If a variable holds such an
item too, that item gets a row which points into the pickle.

The tags, the order of the fields and the keys in `to_state` are part of the checkpoint format.
"""

from __future__ import annotations

import dataclasses
import pickle
import types
from collections import deque
from typing import Any

import torch

from preempt._checkpoint.encoding.packing import Buffers
from preempt._checkpoint.encoding.safe_pickle import SafeUnpickler
from preempt._checkpoint.encoding.tree import Keys
from preempt._script.introspection import frames, objects
from preempt._script.introspection.objects import is_a

Record = tuple[Any, ...]
Row = tuple[Any, ...]


class Tag:
    """The stored tags. The comment of each lists the fields that follow it."""

    # Values.
    OLD = "old"  # The path of an object of the baseline.
    NEW = "new"  # The number of a row.
    INSIDE = "inside"  # The path of a tracked dict, and a key of it.
    VALUE = "value"  # An immutable value such as a path or a date: its kind in `values.split`, and its parts.
    TUPLE = "tuple"  # The class, and the items.
    CODE = "code"  # The module and the name of a class or a function.
    CLOCK = "clock"  # A reading of a clock.
    SKIPPED = "skipped"  # No fields. It was not worth saving. This may also be a row or a record.
    HANDLE = "handle"  # No fields. Only the script can make this object.
    PACKED = "packed"  # In place of a list of values, or of a row: its number among the packed ones.

    # Rows.
    OBJECT = "object"  # The class, and a dict of attributes.
    CONTAINER = "container"  # The class, the attributes, the items, and its `maxlen` or `default_factory`.
    TENSOR = "tensor"  # The data, the device, (trainable, is a parameter), and the path of a like DTensor.
    NUMPY = (
        "numpy"  # The dtype, the shape and the bytes. A large one has None, None and (dtype, shape, data).
    )
    VIEW = "view"  # The path of a tensor of the baseline, and the view's shape, strides and offset in it.
    GENERATOR = "generator"  # Its kind, its parts, and its state. As a record it has only the state.
    PICKLE = "pickle"  # The bytes of an object that the user has marked with `preempt.pickled`.
    METHOD = "method"  # The object and the method's name. A `partial` has (func, args, keywords) and None.

    # Records.
    ENTRIES = "entries"  # A dict of the changed entries, the removed keys, and for a dict the order of keys.
    ITEMS = "items"  # All items of a container.
    ORDER = "order"  # For each item of a shuffled list: its index in the baseline.
    ARRAY = "array"  # A row with the new data or None, and whether the tensor is trainable.
    STATE = "state"  # The result of `state_dict()`. As a row it has the class first.


SKIPPED = (Tag.SKIPPED,)
HANDLE = (Tag.HANDLE,)
OTHER_DATA = (Tag.HANDLE, "data")
"""The value for a loader or a dataset that the loops have made and put in the place of a different one."""


@dataclasses.dataclass
class Snapshot:
    """All that has changed since a baseline."""

    records: list[Record] = dataclasses.field(default_factory=list)
    rows: list[Row] = dataclasses.field(default_factory=list)
    tensors: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The data of large arrays, which shares its memory with the script. A mark has none."""
    packed: Buffers | None = None
    """Two pickles: the lists of packed items, and those objects in them that also have rows."""
    packed_tensors: Any = None
    """The value that stands for the tuple of all tensors in those pickles."""

    def replaced_data(self) -> list[Keys]:
        """The paths of the entries that are `OTHER_DATA`."""
        paths = []
        for path, tag, *fields in self.records:
            if tag == Tag.ENTRIES:
                paths += [(*path, key) for key, value in fields[0].items() if value == OTHER_DATA]
        return paths


def may_be_named(obj: Any) -> bool:
    """Whether a snapshot may refer to this class or function by its name.

    If it could name any function, such as `os.system`, a checkpoint could make the script run foreign code.
    """
    if not is_a(obj, (type, types.FunctionType, types.BuiltinFunctionType)):
        return False
    if not is_a(obj, type) and "<" in obj.__qualname__:  # A lambda, or a function inside another.
        return False
    module = str(obj.__module__)
    if is_a(obj, types.BuiltinFunctionType):
        return module in ("torch", "torch._C._nn")
    is_default_factory = obj in (int, float, list, dict, set, deque)
    is_torch_part = module.startswith(("torch.nn.", "torch.optim."))
    return is_default_factory or is_torch_part or frames.is_users(objects.namespace_of(obj))


def to_state(snapshot: Snapshot, notes: dict[str, Any]) -> dict[str, Any]:
    """The state that a checkpoint stores for a snapshot and its notes."""
    fields = {
        "records": snapshot.records,
        "rows": snapshot.rows,
        "packed_tensors": snapshot.packed_tensors,
        "notes": notes,
    }
    plain = torch.frombuffer(bytearray(_dumps(fields)), dtype=torch.uint8)
    return {"plain": plain, "tensors": snapshot.tensors, "packed": snapshot.packed}


def from_state(state: dict[str, Any]) -> tuple[Snapshot, dict[str, Any]]:
    """The snapshot and the notes in a state from `to_state`."""
    fields = _loads(state["plain"].numpy().tobytes())
    snapshot = Snapshot(
        records=fields["records"],
        rows=fields["rows"],
        tensors=state["tensors"],
        # Checkpoints of format 1 have nothing packed.
        packed=state.get("packed"),
        packed_tensors=fields.get("packed_tensors"),
    )
    return snapshot, fields["notes"]


def to_mark(snapshot: Snapshot) -> bytes:
    """The stored form of a snapshot from a quick comparison. It shares no memory with the script."""
    return _dumps((snapshot.records, snapshot.rows))


def from_mark(mark: bytes) -> Snapshot:
    records, rows = _loads(mark)
    return Snapshot(records, rows)


def _dumps(plain: Any) -> bytes:
    """Only for atoms, tuples, lists and dicts. torch's own safe loader is a hundred times slower on them."""
    return pickle.dumps(plain, protocol=4)


def _loads(data: bytes) -> Any:
    """Unpickle plain values. A pickle that names any class or function is refused."""
    return SafeUnpickler(data, {}).load()
