"""Keeps a drilled command from changing any file that was there before.

Users drill the command of a real run, which would overwrite that run's results. A hook in Python cannot
prevent that, since it does not see what native libraries and other programs write. So we have the kernel
enforce it.

1. `setup` prepares the protection for one run. It takes the first of two ways that works on this machine.
2. `overlay` is the first way. It builds a copy-on-write view of all files, in which the command writes as
   usual, but only the command sees its changes. `likely_paths` guesses which paths the view must prepare.
3. `landlock` is the second way. It uses the Linux feature of that name to forbid writes outside the drill's
   own folders. `working_copy` copies the working folder there, so that most scripts can still write their
   results.
4. `entry` is the program that puts a process under the protection. The drill starts the command through it.
5. `srun` takes the place of Slurm's srun, and starts each task through `entry` too.
6. `kernel` makes the system calls that Python lacks.
"""

__all__: list[str] = []
