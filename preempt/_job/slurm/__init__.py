"""The only code that runs Slurm's commands inside a job: `squeue`, `scontrol` and `sinfo`.

The rest of the library sees only the interface `Job` of `_base/scheduler.py`. The files, in reading order:

- `job.py` implements that interface. It reads Slurm's variables, and asks `squeue` about the job.
- `requeue.py` requeues the job, and confirms that this has worked.
- `next_start.py` changes a requeued job: it excludes faulty nodes, and restores the time limit.
- `client.py` runs one command with a timeout, for all of the above.
- `runner.py` is the small process that starts the commands, so that a stalled disk cannot stop them.
- `times.py` parses time limits.
"""

__all__: list[str] = []
