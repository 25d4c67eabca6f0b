"""`preempt selftest`: the drill's probe in the demo's training, as real jobs on the user's own cluster.

`plan` chooses the jobs, `jobs` submits and follows them, `script` is what they run, and `checks` reads what
they have left in the scratch folder. `selftest` does all that in order, with the drill if there is no Slurm.
"""
