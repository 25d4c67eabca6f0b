"""The start-up hook: the code that runs inside every Python below `preempt run`.

`preempt run` puts this folder on `PYTHONPATH`. The job may start any Python, including one that does not have
`preempt` installed. So the files here are loaded by their paths, and do not import our package at their top.

- `sitecustomize.py` is the entry point, which Python imports by itself.
- `launchers.py` adjusts torchrun and `accelerate launch`.
- `supervisor_link.py` talks to the supervisor.
"""
