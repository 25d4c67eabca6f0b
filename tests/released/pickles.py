"""Writes the objects that a submitit job may hold, as `guard.pickle` and so on. `trainings.py` loads them."""

import pickle
import sys
from pathlib import Path

import preempt

if __name__ == "__main__":
    if sys.argv[1] == "lightning":
        from preempt.integrations.lightning import PreemptCallback

        objects = {"lightning": PreemptCallback(dir="run", sync="broadcast")}
    elif sys.argv[1] == "transformers":
        from preempt.integrations.transformers import PreemptCallback

        objects = {"transformers": PreemptCallback(dir="run")}
    else:
        config = preempt.Config(signal="USR1", keep=3, save_every_s=None)
        objects = {"config": config, "guard": preempt.Guard(config, dir="run")}
    for name, each in objects.items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(each, protocol=4))
