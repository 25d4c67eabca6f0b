"""Saves the tracked objects to checkpoints that appear whole or not at all, and loads them again.

`docs/checkpoints.md` describes the behaviour and the format. This package knows nothing of Slurm, signals or
the training loop. The guard gives it the objects, a folder, and a way for the ranks to exchange small values.

At a save, a state takes this way to the disk, and at a load it takes the same way back:

    the script's object --tracking--> its state --encoding--> a tree of plain values and tensors
                        --formats--> the parts of files --disk--> a folder `step-N`

Read in this order:

- `manager.py` is what the guard calls: it restores the newest good checkpoint, and saves new ones.
- `collective.py` makes each stage succeed on all ranks or fail on all ranks.
- `save/` has the stages of a save, and `load/` those of a resume, and also `preempt.load`.
- `tracking/` knows how each kind of object gives its state and takes it back.
- `encoding/` turns a state into values that can be loaded without running code.
- `formats/` lays an encoded state out in files, and finds it there again.
- `disk/` writes and checksums those files, and commits and prunes the folders.
- `preflight.py` checks at `resume()` that a later save will work.
- `markers.py` has `per_rank`, `ignore` and `pickled`.

The `__init__.py` files import nothing. Most modules here import torch, and `markers.py` must work without it.
"""

__all__: list[str] = []
