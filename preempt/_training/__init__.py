"""What happens inside a guard's block: the resume, the safe points, a stop, and the end.

An *attempt* is the life of one guard on one rank. `Guard` and the framework adapters talk to the class
`Attempt`, which hands each call to one of the parts in this package.

The path of a SIGTERM
---------------------

1. `signal_handlers.py`: the handler closes the gate, so that the next `guard.step()` does more than count.
   A thread turns the signal into a *notice*, which is a request to stop, and gives it to `AttemptState`.
2. `safe_points.py`: at that step the ranks agree to obey the notice, with the help of `coordinator.py`.
3. `stop.py`: the ranks save through `saver.py`. Rank 0 asks Slurm why the signal came, through
   `requeuer.py`. Then every rank raises `Preempted`.
4. `ending.py`: the exception leaves the guard's block. When all ranks have left it, rank 0 requeues the job
   through `requeuer.py`, and the processes exit with code 75.

If a rank crashes or hangs, the ranks cannot take this path together. `failures.py` then ends the job.

The files, in reading order
---------------------------

A part calls only the parts that stand below it in this list. There is one exception: `AttemptState` passes
the job's first failure up to `failures.py` at once, because the training thread may be stuck.

The interface:

- `attempt.py` builds the parts, opens and closes them, and is what the guard and the adapters call.

The work of the training thread:

- `ending.py` makes the final save, and leaves the guard's block.
- `safe_points.py` does what is due after a step: a save, a stop, or nothing.
- `stop.py` carries out a stop on which the ranks have agreed.
- `resume.py` lets the ranks meet, and loads the newest checkpoint.
- `run_claim.py` checks that this checkpoint belongs to this training. It uses `fingerprinting.py` and
  `new_settings.py`.

The work of the background threads:

- `failures.py` ends the job after a crash, a hang or a second Ctrl-C.
- `deadline_timer.py` stops the job before its time limit, and requeues it if a stop takes too long.
- `watchdog.py` looks for dead ranks, dead children and hangs.
- `chores.py` does the regular work that needs the disk.

The services that both of these use:

- `requeuer.py` asks Slurm what is happening, decides on the exit code, and requeues the job.
- `saver.py` writes and loads checkpoints. It uses `save_schedule.py` and `hooks.py`.
- `reporting.py` knows how much work is saved, and tells the supervisor.
- `coordinator.py` connects the ranks to each other.
- `watched_processes.py` watches the children that were given to `guard.watch`.
- `signal_handlers.py` owns the signals.
- `state.py` holds what all parts share. It uses `phases.py`, `observers.py` and `timing.py`.

Two features stand apart. `spawn.py` and `spawn_child.py` are `preempt.spawn`. `wandb_service.py` keeps the
death of wandb's service process from breaking a stop.
"""

__all__: list[str] = []
