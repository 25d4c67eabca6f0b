"""The run's folder: which one belongs to a training, and everything in it that is not a checkpoint.

A *run* is one training's folder and history. It lasts over all attempts, however often the job is requeued.
This package has three parts. `docs/runs.md` has the same rules from the user's side.

An attempt takes the folder, and holds it:

1. `folder.py` is what the guard talks to. It has one object on each rank. `run_dir.py` says where it is.
2. `run.py` is rank 0's hold on the folder. `lock.py` keeps other jobs out, `record.py` notes what happens,
   and `finished_marker.py` says that the training is over.
3. `containers.py` refuses a folder that would be gone after a requeue.

A training must go on from its own checkpoints, and never from those of another training:

4. `fingerprint.py` describes a training in plain values. `texts.py` turns arguments into such values, and
   `steady.py` removes from them what is new on each start, such as the date.
5. `earlier_run.py` reads a folder that already holds a run.
6. `series.py` compares the training with those runs, and picks one. Its errors are in `refusals.py`.

Commands look at a run from outside:

7. `attempts.py` and `history.py` sum up the record for `preempt status`, and `advice.py` suggests a setting.
8. `requests.py` carries `preempt save` and `preempt stop` to the job, and `client.py` waits for the answer.
"""

__all__: list[str] = []
