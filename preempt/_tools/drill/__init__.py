"""`preempt drill`: runs a command undisturbed, then again with stops, and compares every step.

Two sides take part. The drill's own process starts the user's command and judges the results. Inside the
command, each guard gets a probe, which hashes the training state at every step and sends the signals. The two
sides talk through files in a scratch folder, so the command may use any launcher.

What the two sides tell each other:

1. `instructions` says where the probes must send signals, and where they must end the run.
2. `trace` has the events that the probes write back.

Inside the command. Only these two modules need torch:

3. `probe` observes each step, and follows the instructions.
4. `digests` turns the state into short texts that can be compared.

In the drill's own process:

5. `drill` is the entry point. It goes from the first run to the verdict, and fills in a `report`.
6. `runner` starts the command. The package `protection` keeps it from changing the user's files.
7. `coverage` decides how far a run must go, and where it is stopped.
8. `disturbed_run` follows the run that has the stops. `early_verdicts` ends a drill whose command has failed.
9. `compare` finds the first step that differs, and `diagnose` guesses the cause.
"""

__all__: list[str] = []
