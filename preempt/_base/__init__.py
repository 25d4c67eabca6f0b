"""Small helpers and plain values that every other package uses.

This is the lowest layer. It does not import torch before the user's script has done so, so a supervisor or a
command can use all of it. The files hardly depend on each other. Read the first group, and look the others up
when you meet them.

The values that pass between ranks and processes:

- `notice.py`: a request to save or to stop, and a failure.
- `outcome.py`: how an attempt has ended.
- `scheduler.py` and `peers.py`: the interfaces to Slurm, and to the other ranks.
- `data_match.py`: whether two summaries are of the same data.
- `launch_context.py`: what a launcher tells the guards below it. `job_variables.py` checks that it is meant
  for this job, and `supervisor_search.py` recovers it if the environment was cleared.

This process, and others:

- `this_rank.py`: which rank this process is.
- `process_info.py`: what /proc says about a process.
- `threads.py`, `stacks.py`, `waits.py` and `log.py`: our threads, their stacks, fixed waits, and the logger.

Files on a shared file system:

- `faults.py`: whether an error is the fault of the script, of a node or of the file system.
- `storage_errors.py`: waiting out the faults of a file system.
- `json_files.py` and `own_files.py`: small JSON files.

Changing other libraries:

- `patches.py`: replacing a method in a way that can be undone.
- `import_hooks.py`: acting on a module once the script has imported it.
- `private_names.py`: checking that a private name still exists.
"""
