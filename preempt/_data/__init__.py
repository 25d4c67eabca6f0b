"""What a resumed run needs, beside its tracked objects, to end with the same bits as one that never stopped.

From the top: `progress` follows the user's loops. It has a `cursor` for each loader, which makes one of the
`passes` for each epoch. A pass reads from a `source`, and reaches its loader through a `loader_adapter`.
`stored` has the keys under which all of these are saved, and `set_epoch` gives a loader's parts their epoch.
`counted_streams`, `datasets_streams` and `webdataset_stages` hold what we know of other packages' streams,
and `wrappers` looks into the iterables that a script puts around a `DataLoader`.
`schedules` moves each `scheduler` to its place when the number of steps has changed, and
`loop_schedules` tells it of the guard's loops.
"""

__all__: list[str] = []
