"""The parts of Lightning's `PreemptCallback`.

A `trainer.fit()` passes through these files, in this order:

- `launch` opens the guard in each rank, under whichever launcher starts the ranks.
- `fit` is the exact adapter. It puts safe points into Lightning's loops, and brings a resumed run back to
  them. `public` takes its place if Lightning lacks a private name, and `adapter` has what the two share.
- `ckpt_file` writes and reads the ordinary Lightning checkpoint inside each of our checkpoints.
- `state`, `loaders`, `schedules` and `pruning` save what that file leaves out.
- `checkpoint_files`, `loggers` and `trackers` make `ModelCheckpoint` and the loggers go on where they were.

`predictions` lets a `trainer.predict()` run again without writing its rows twice.

`auto_requeue` and `hpc_files` need no callback. They serve the modes in which Lightning has the signals.

Only `private` knows the names that Lightning does not document. The other files reach them through it.
"""

__all__: list[str] = []
