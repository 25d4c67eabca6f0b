"""The script that the drill runs. Its arguments are the fields of a `Workload`, as JSON, and its steps."""

import json
import sys

import preempt
from benchmarks.interfaces.with_guard import train_on
from benchmarks.interfaces.workload import Workload, make_loader, make_optimizer


def main():
    model = Workload(**json.loads(sys.argv[1])).build_model()
    optimizer, loader = make_optimizer(model), make_loader()
    with preempt.Guard() as guard:
        guard.resume(model=model, optimizer=optimizer)
        for batch in guard.batches(loader, until_step=int(sys.argv[2])):
            train_on(batch, model, optimizer)
            guard.step()


if __name__ == "__main__":
    main()
