"""The keys under which the state of the loops and loaders is stored in a checkpoint.

Each table here is a "layout". The code uses the names on its left side, and checkpoints hold the keys on its
right side. The left side may change with the code. The right side must never change, since the checkpoints of
earlier releases must still load. `Progress` and `Cursor` translate between the two in their `state_dict` and
`load_state_dict`. Saving a name that is in no layout fails, so nobody can add to the format by accident.

A value that has no layout of its own is stored as it is. Examples are the results of `rng.capture()` and
`plain.encode()`, and dicts whose keys are the names of loaders.
"""

from __future__ import annotations

from typing import Any

Layout = dict[str, "str | tuple[str, Layout]"]
"""For each name: its stored key, or that key together with the layout of its value."""

# The loops. The first three layouts are for the classes of `resume_point`.

_EPOCH_LOOP: Layout = {
    "ordinal": "loop",
    "epoch": "number",
    "in_progress": "inside",
    "left_by_break": "broken",
    "began_at": "began_at",
    "tracked_steps": "batched",
    "untracked_before": "loose_before",
    "ended_loops": "ended",
}
_LOOP_POSITION: Layout = {
    "steps": "steps",
    "rng": "rng",
    "name": "name",
    "until_step": "until_step",
    "after_loop": "after",
    "consumed": "consumed",
}
_RESUME_POINT: Layout = {
    "position": ("place", _LOOP_POSITION),
    "ended_outside": "outside",
    "ended_inside": "inside",
}
# The state of a `Progress`.
PROGRESS: Layout = {
    "steps": "steps",
    "rng": "rng",
    "first_rng": "first_rng",
    "epoch_rng": "epoch_rng",
    "rng_after": "rng_after",
    "gradients": "gradients",
    "epoch_loop": ("epochs", _EPOCH_LOOP),
    "ended_loops": "ended",
    "loaders": "loaders",  # By name. Each is already encoded with `CURSOR`.
    "resume_point": ("route", _RESUME_POINT),
    "untracked_steps": "astray",
    "schedules": "schedules",
    "pass_sizes": "pass_sizes",  # By name. Each is a list of the fields of a `SavedPass`.
    "early_exit": "early_exit",
}

# The loaders.

# A result of `OwnedState.snapshot`.
_SNAPSHOT: Layout = {"rng": "rng", "owned": "owned", "set_epoch_calls": "set_epoch"}
# A place from which the `DataLoader` inside a wrapper can go on. See `wrapped_pass`.
RESTART: Layout = {
    "inner_pass": "inner_pass",
    "inner_state": "inner",
    "snapshot": ("snapshot", _SNAPSHOT),
    "given": "given",
    "held_back": "held_back",
    "reference_batch": "witness",
}
# A `WrapperHistory`.
_WRAPPER_HISTORY: Layout = {
    "inner_passes": "inner_passes",
    "requests": "requests",
    "since_request": "since_request",
    "taken": "taken",
    "given": "given",
    "lookahead": "lookahead",
    "is_regular": "regular",
    "starts": "starts",  # Each is already encoded with `RESTART`.
    "reference_batch": "witness",
}
# The state of a `Pass`. Each class of pass uses only some of the names.
_PASS: Layout = {
    # These are from its `Source`.
    "at_iter": ("opened", _SNAPSHOT),
    "at_first_item": ("first", _SNAPSHOT),
    "drawn": "drawn",
    "exhausted": "exhausted",
    "first_batch_digest": "witness",
    "isolated_rng": ("aside", {"rng": "rng", "shared_origins": "twins"}),
    # These are for a stream.
    "stream_state": "own",
    "stream_ended": "ran_out",
    "start_state": "start_state",
    "before_request": "before_request",
    # These are for a wrapper.
    "offset": "offset",
    "inner_state": "inner",  # This is already encoded with `CURSOR`.
    "wrapper": ("wrapper", _WRAPPER_HISTORY),
    "wrapper_digest": "wrapper_digest",
    "restarts": "restarts",  # Each is already encoded with `RESTART`.
}
# The state of a `Cursor`.
CURSOR: Layout = {
    "passes": "passes",
    "epoch": "epoch",
    "position": "position",
    "size": ("size", {"batches": "batches", "samples": "samples", "ranks": "ranks", "workers": "workers"}),
    "open_pass": ("pass", _PASS),
    "owned": "now",
    "initial_digests": "origin",
    "worker_start_state": (
        "birth",
        {**_SNAPSHOT, "epoch": "epoch", "pass_number": "pass_number", "seeds_stay_alike": "alike"},
    ),
    "next_stream_state": "carry",
    "resized": "resized",
    "set_epoch_calls": "set_epoch",
    "looks_inside": "looks_inside",
}

# Where a wrapper stands between two passes.
WRAPPER_BETWEEN_PASSES: Layout = {"inner_state": "inner", "unfinished": ("unfinished", _PASS)}

# Where one of the `counted_streams` stands between two passes.
COUNTED_STREAM: Layout = {"epoch_counts": "epochs", "loader_state": "loader"}

# The first part of each path in a loader's `OwnedState`.
ROOTS: Layout = {
    "loader": "loader",
    "generator": "generator",
    "sampler": "sampler",
    "dataset": "dataset",
    "collate_fn": "collate",
}

# What each worker gives torchdata in place of its dataset's state.
WORKER: Layout = {"dataset_state": "own", "ended": "done", "rng": "preempt.rng"}


def encode(layout: Layout, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with its stored keys in place of its names."""
    encoded = {}
    for name, value in state.items():
        key, inner_layout = _split_entry(layout[name])
        if inner_layout and value:  # A value that has a layout may also be None or empty.
            value = encode(inner_layout, value)
        encoded[key] = value
    return encoded


def decode(layout: Layout, saved: dict[str, Any]) -> dict[str, Any]:
    """Undo `encode`. Keys that the layout does not know are dropped, and missing keys stay missing."""
    decoded = {}
    for name, entry in layout.items():
        key, inner_layout = _split_entry(entry)
        if key not in saved:
            continue
        value = saved[key]
        if inner_layout and value:
            value = decode(inner_layout, value)
        decoded[name] = value
    return decoded


def _split_entry(entry: str | tuple[str, Layout]) -> tuple[str, Layout]:
    """Return the stored key and the layout of the value. That layout is empty if the value has none."""
    return (entry, {}) if isinstance(entry, str) else entry
