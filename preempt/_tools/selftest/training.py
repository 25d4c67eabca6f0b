"""The constants of the training that the selftest's jobs run.

They are not in `script`, because that imports torch, which the process that submits the jobs does not need.
"""

RUN = "run"
"""The guard's option `name`, and so the name of the run's folder."""
STEPS = 40
SAVE_EVERY_STEPS = 10
