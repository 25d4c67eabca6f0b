"""`preempt demo`: a drill of a small training script of ours, described line by line as it happens.

1. `corpus` provides the text that the model learns from.
2. `train` is the training script. The selftest runs the same training.
3. `demo` drills that script, and turns the drill's events into lines for the user.
"""

__all__: list[str] = []
