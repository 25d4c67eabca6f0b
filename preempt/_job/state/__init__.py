"""What the processes of a job know about it, and how they tell each other.

A job has many processes, on many nodes, and Slurm may start it many times. These processes cannot rely on
torch's process group: a supervisor has none, and after a failure it is gone. So they have two other ways to
talk. The *journal* is a set of files on the shared disk, and reaches all nodes and all later starts. The
*channel* is a socket between a supervisor and the processes below it.

The files, in reading order:

- `job.py` finds the Slurm job that this process belongs to.
- `start.py` numbers the starts of a job, and says which start repeats the work of which.
- `identity.py` says which start this process belongs to, and where the job's folder is.
- `file_names.py` turns any text into a part of a file name.
- `journal.py` writes and reads the journal, and `job_history.py` says what its entries mean.
- `turns.py` uses the journal so that only one of the job's tasks calls Slurm.
- `channel.py` is the guard's side of the channel.
- `chain.py` treats several jobs of one name as the starts of one job.
"""
