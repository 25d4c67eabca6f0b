"""What `attach` does to a submitit executor, in the process that submits and in the tasks that run.

In the process that submits:

- `submitter` takes over the executor's last step, and changes the job's command to ours.
- `sbatch` writes the `#SBATCH` lines, and `job_spec` has what the job is told on its command line.
- `watcher` tells `job.result()` when a job has ended without a result.

In each task:

- `__main__` is that command. It holds back early signals.
- `supervision` puts the supervisor of `preempt run` above the task, on Slurm.
- `task` runs submitit's own entry point, applies the mode, and decides what result to leave.

Under the local executor, `controller` stands in for Slurm. Only `private` knows the names that submitit does
not document.

Wrapping the job's callable would be simpler than changing its command, but would do less. It could not
protect the unpickling, which imports the user's frameworks, and whatever `checkpoint()` returns would have to
be wrapped again.

Jobs wait in the queue while users upgrade. Their command lines and pickles name this package, `controller`,
`Submitter`, `SlurmJob` and the fields of `JobSpec`, so those names must not change.
"""

__all__: list[str] = []
