"""The loops over `guard.epochs()` and `guard.batches()`.

A resumed script runs from its first line again, and Python cannot jump into a loop. So the loops that were
over before the stop are empty, and the interrupted loop goes on from its saved batch. In reading order:

1. `batches` has the object that `guard.batches()` returns.
2. `resume_point` has the records of the loops, and decides which loops a resumed script must skip.
3. `phases` has the stages of the script's way back.
4. `progress` runs the loops, as generators.
5. `progress_state` turns what those have seen into a checkpoint, and loads it again.
6. `early_end` decides whether a new job trains on after early stopping.
7. `loop_schedules` tells the package `learning_rate` about the loops.

The package `_script` follows the script's own loops, such as `for step in range(n)`.
"""
