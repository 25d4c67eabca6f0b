"""submitit's two ends: the process that submits, and the task that runs.

An attached job starts as `python -m preempt.integrations._submitit`, which runs submitit's own entry
point. Wrapping the callable would do less: it cannot protect the unpickling, which imports the user's
frameworks, and whatever `checkpoint()` returns would have to be wrapped again. On Slurm it first
puts a supervisor above itself.
"""

__all__: list[str] = []
