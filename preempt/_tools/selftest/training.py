"""The training that the selftest's jobs run, as its plan, its script and its checks all know it."""

RUN = "run"
STEPS, SAVE_EVERY = 40, 10
