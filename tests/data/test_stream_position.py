"""A stream behind Accelerate's loaders resumes from its state, and a stop cuts a replay short."""

import json
import random
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import preempt
from tests.support.events import send
from tests.support.processes import HUGGING_FACE, calling


def read(row):
    with Path("reads").open("a") as file:
        file.write(".")
    return {"x": row["i"] + random.random() / 2}


class Rows(IterableDataset):
    at = laps = 0

    def __iter__(self):
        while self.at < 61:
            self.at += 1
            yield read({"i": self.at + 100 * self.laps})
        self.at, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"at": self.at, "laps": self.laps}

    def load_state_dict(self, state):
        vars(self).update(state)


def train(kind, workers, dispatch, stops):
    import accelerate
    import datasets

    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch, split_batches=bool(dispatch))
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)

    def attempt(folder, stop_at, seen):
        accelerate.utils.set_seed(0)
        table = datasets.Dataset.from_dict({"i": range(61)}).to_iterable_dataset(num_shards=20)
        data = Rows() if kind == "own" else table.map(read, remove_columns=["i"])
        loader = accelerator.prepare(DataLoader(data, batch_size=4, num_workers=workers))
        with preempt.Guard(dir=folder) as guard:
            guard.resume()
            for _ in guard.epochs(2):
                for batch in guard.batches(loader):
                    first_reads.setdefault(stop_at, Path("reads").stat().st_size)
                    seen.append(
                        [batch["x"].tolist(), accelerator.gradient_state.end_of_dataloader, random.random()]
                    )
                    if guard.steps + 1 == stop_at:
                        guard.request_stop()
                    guard.step()

    whole, pieces, first_reads = [], [], {}
    attempt("whole", 0, whole)
    for stop_at in (*stops, None):
        accelerator.wait_for_everyone()
        Path("reads").write_text("")
        accelerator.wait_for_everyone()
        try:
            attempt("run", stop_at, pieces)
        except preempt.Preempted:
            assert stop_at
    result = {"whole": whole, "pieces": pieces, "reads": list(first_reads.values())}
    Path(f"result-{accelerator.process_index}.json").write_text(json.dumps(result))


@pytest.mark.parametrize(
    ("kind", "workers", "dispatch", "size"),
    [("datasets", 0, True, 2), ("own", 0, True, 2), ("own", 0, False, 1), ("datasets", 1, True, 1)],
)
def test_a_stream_is_not_read_again_under_accelerate(sandbox, kind, workers, dispatch, size):
    pytest.importorskip("accelerate")
    stops = (1, 12, 14, 15, 16, 18, 30)  # An epoch has 16 steps, and its last batch is short.
    ranks = sandbox.ranks(*calling(train, kind, workers, dispatch, stops), size=size, preload=HUGGING_FACE)
    assert ranks.wait(180) == [0] * size, ranks.output
    for rank in range(size):
        result = json.loads((sandbox.folder / f"result-{rank}.json").read_text())
        assert result["pieces"] == result["whole"] and len(result["whole"]) == 32
        assert max(result["reads"]) <= (44 if workers else 20), result["reads"]
    assert "WARNING" not in ranks.output and "not bit-exact" not in ranks.output


def replay(slowly):
    class Stream(IterableDataset):
        def __iter__(self):
            for number in range(1000):
                if slowly and number == 5:
                    send("USR2")
                time.sleep(0.2 * slowly)
                yield torch.tensor(number)

    try:
        with preempt.Guard(dir="run") as guard:
            guard.resume()
            for number in guard.batches(DataLoader(Stream())):
                assert number == guard.steps
                if number == 899:
                    guard.request_stop()
                guard.step()
    except preempt.Preempted as stop:
        print(f"stopped at {stop.step} by {stop.cause}")
        raise


def test_a_stop_does_not_wait_for_a_replay(sandbox):
    assert sandbox.call(replay, False).wait() == 75
    cut_short = sandbox.call(replay, True)
    assert cut_short.wait(60) == 75 and "stopped at 900 by warning" in cut_short.output
    assert "Traceback" not in cut_short.output and "nothing new to save" in cut_short.output
    assert sandbox.call(replay, False).wait() == 0
