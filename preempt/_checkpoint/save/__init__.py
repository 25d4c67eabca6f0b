"""Saves a checkpoint, on all ranks together.

Most state is the same on all ranks. So rank 0 writes it once, and each other rank writes only what differs
from that. A save at a stop writes straight from the live tensors. A periodic save copies them first if there
is enough memory, and writes the copy on a thread while training goes on.

Read in this order:

- `saving.py` has the four stages of a save.
- `capture.py` takes one rank's state, and divides it among the files.
- `differences.py` finds where a rank's state differs from rank 0's.
- `non_finite.py` looks for NaN and infinity in the weights.
- `redirect.py` sends the files of the `Trainer` and of Accelerate through our writer.
- `memory.py` tells whether a copy of the state fits in memory. A resume uses it too.
- `disk_space.py` tells whether a checkpoint fits on the disk.
"""
