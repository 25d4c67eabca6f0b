"""Reads what tells one training of a script from another: its settings, its data and its sweeper's trial.

One script may train several times, for example once for each seed or fold. After a restart, each of those
trainings must find its own checkpoints. `preempt._training.fingerprinting` makes a fingerprint for that, from
the values that this package reads. Nothing here is part of a checkpoint.

1. `settings` reads the arguments, configs and constants around the guard.
2. `trials` tells whether a sweeper such as Optuna has picked the training.
3. `data_summary` finds the script's datasets and arrays, and `summaries` makes a short summary of each.
"""

__all__: list[str] = []
