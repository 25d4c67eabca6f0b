"""`preempt drill`: run a command undisturbed, then with stops, and compare every step.

`drill` directs, through `stage`. Inside the job, `probe` follows the `orders` and writes a `trace`.
`reach` says how far a run goes, and where it is stopped. `protection` keeps the command from changing the
user's files. Only the modules that the probe imports need torch.
"""

__all__: list[str] = []
