"""Keeps a drilled command from changing any file that was there before.

The kernel enforces this, since a hook in Python does not see what native libraries and other programs write.
There are two ways, and `setup` takes the first that works on this machine:

1. `overlay` builds a copy-on-write view of all files. The command writes as usual, and only it sees that.
2. `landlock` forbids writes outside the drill's own folders, and `working_copy` makes a copy of the working
   folder there, so that most scripts can still write their results.

Each process that the drill or `srun` starts goes through `entry`, which puts it under the protection.
"""

__all__: list[str] = []
