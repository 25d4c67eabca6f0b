"""The supervisor: a process that watches over a training, and ends the job when the training cannot.

A process cannot requeue its own job while it is still importing torch, is stuck on a stalled disk, or has
crashed. A supervisor can, because it is small and does nothing else. There are two kinds. `preempt run`
supervises a command, and uses all files here. `preempt.spawn` supervises its children, and uses only
`forwarder.py` and what that needs. Supervisors can be nested, as in `preempt run -- srun ...`.

The files, in reading order:

- `main.py` sets up `preempt run`, starts the command, and starts it again where that is wanted.
- `watch.py` is the loop that runs while the command does.
- `forwarder.py` passes each signal on to the processes that should get it.
- `server.py` is the supervisor's side of the channel to the guards.
- `job_end.py` decides how the job ends once the processes are gone.
- `retry.py` lets all tasks agree on `--retry`.
- `subreaper.py` and `process_tree.py` start, find and end the processes.
- `srun.py` puts a supervisor into each task of an `srun` command.
- `environment.py` makes the command's environment. It activates `site/`, which runs inside each Python below.
- `seeds.py` gives each of those Pythons the same seed on every start.
"""

__all__: list[str] = []
