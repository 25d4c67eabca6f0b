"""The keys under which the loops and loaders are saved in checkpoint format 1.

The code uses the names on the left, and checkpoints hold those on the right. The left side may change with
the code. The right side never changes, since the checkpoints of earlier releases must load. `Progress` and
`Cursor` translate in their `state_dict` and `load_state_dict`, and saving a name that is not here fails.

A value with no layout of its own is stored as it is: `rng.capture()`, `plain.encode()`, and dicts by name.
"""

from __future__ import annotations

from typing import Any

Layout = dict[str, "str | tuple[str, Layout]"]
"""For each name: its stored key, and the layout of its value if that has one."""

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
PROGRESS: Layout = {
    "steps": "steps",
    "rng": "rng",
    "first_rng": "first_rng",
    "epoch_rng": "epoch_rng",
    "rng_after": "rng_after",
    "gradients": "gradients",
    "epoch_loop": ("epochs", _EPOCH_LOOP),
    "ended_loops": "ended",
    "loaders": "loaders",  # By name, each as `CURSOR` says.
    "resume_point": ("route", _RESUME_POINT),
    "untracked_steps": "astray",
    "schedules": "schedules",
    "pass_sizes": "pass_sizes",  # By name, each as `SavedPass` has it.
    "early_exit": "early_exit",
}

_SNAPSHOT: Layout = {"rng": "rng", "owned": "owned", "set_epoch_calls": "set_epoch"}
RESTART: Layout = {
    "inner_pass": "inner_pass",
    "inner_state": "inner",
    "snapshot": ("snapshot", _SNAPSHOT),
    "given": "given",
    "held_back": "held_back",
    "witness": "witness",
}
_WRAPPER_HISTORY: Layout = {
    "inner_passes": "inner_passes",
    "requests": "requests",
    "since_request": "since_request",
    "taken": "taken",
    "given": "given",
    "lookahead": "lookahead",
    "is_regular": "regular",
    "starts": "starts",  # Each as `RESTART` says.
    "witness": "witness",
}
_PASS: Layout = {
    "at_iter": ("opened", _SNAPSHOT),
    "at_first_item": ("first", _SNAPSHOT),
    "drawn": "drawn",
    "exhausted": "exhausted",
    "first_batch_digest": "witness",
    "isolated_rng": ("aside", {"rng": "rng", "shared_origins": "twins"}),
    "stream_state": "own",
    "stream_ended": "ran_out",
    "start_state": "start_state",
    "before_request": "before_request",
    # Of a pass over a wrapper.
    "offset": "offset",
    "inner_state": "inner",  # As `CURSOR` says.
    "wrapper": ("wrapper", _WRAPPER_HISTORY),
    "wrapper_digest": "wrapper_digest",
    "restarts": "restarts",  # Each as `RESTART` says.
}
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
WRAPPER_BETWEEN_PASSES: Layout = {"inner_state": "inner", "unfinished": ("unfinished", _PASS)}

# Where one of the `counted_streams` stands between two passes.
COUNTED_STREAM: Layout = {"epoch_counts": "epochs", "loader_state": "loader"}

# The first part of each path in the state that a loader owns.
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
    """`state` under its stored keys."""
    encoded = {}
    for name, value in state.items():
        key, inner = _entry(layout[name])
        encoded[key] = encode(inner, value) if inner and value else value
    return encoded


def decode(layout: Layout, saved: dict[str, Any]) -> dict[str, Any]:
    """Undo `encode`."""
    entries = ((name, *_entry(entry)) for name, entry in layout.items())
    return {
        name: decode(inner, saved[key]) if inner and saved[key] else saved[key]
        for name, key, inner in entries
        if key in saved
    }


def _entry(entry: str | tuple[str, Layout]) -> tuple[str, Layout]:
    return (entry, {}) if isinstance(entry, str) else entry
