"""Everything about the Slurm job: which job this is, how it ends, and how it comes back.

All code that calls Slurm from inside a job is in this package. None of it imports torch, so that
`preempt run` starts quickly and keeps working when the training does not.

Read the parts in this order. Each imports only from the parts before it.

1. `slurm/` runs Slurm's commands, and reads their answers.
2. `state/` has what the processes of a job know about it, and the ways in which they tell each other.
3. `ending/` decides how a start of the job ends, and requeues the job.
4. `supervisor/` is `preempt run`, the process that watches over the user's command.
"""
