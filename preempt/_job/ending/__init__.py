"""How a start of a job ends: ask Slurm what is happening, decide, requeue, and write it down.

Three parties can end a job. Inside a guard's block, the guard does it (`_training/requeuer.py`). Outside,
the supervisor does it (`_job/supervisor/job_end.py`). With no supervisor, the process does it by itself. All
three use the same code, so that a cause always leads to the same exit code and the same requeue.

The files, in reading order:

- `decision.py` turns a cause and the job's state into an exit code, and says whether to requeue.
- `finalize.py` asks Slurm, applies that decision, and records it, once for the whole job.
- `deadline.py` says how much time is left: when to stop for the time limit, and when to give up on a save.
- `other_trainings.py` lets a requeue wait for other trainings in the same job.
- `requeue.py` is `preempt.requeue()`, with which a process ends the job by itself.
- `listener.py` does that on Slurm's SIGTERM, in a process that has neither an open guard nor a supervisor.
- `forced_exit.py` ends a process that cannot leave in the normal way.
"""
