"""The loaders of litdata and of MosaicML's streaming, and their datasets in torch's loader."""

import contextlib
import gc
import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import preempt
from tests.data import streaming_packages
from tests.data.harness import assert_exact, seed
from tests.data.streaming_packages import BATCH, SAMPLES
from tests.data.test_cursor import Noisy, epochs_of, resumed
from tests.integrations.lightning.conftest import PRELOAD
from tests.support.processes import calling

EPOCHS = 3


def under_the_guard(folder, loader, limit, on_batch):
    with preempt.Guard(dir=folder) as guard:
        guard.resume()
        for _ in guard.epochs(EPOCHS):
            for index, batch in guard.batches(loader).enumerate():
                if index == limit:
                    break
                on_batch(guard, batch)
                guard.step()
            on_batch(guard, None)


def under_lightning(folder, loader, limit, on_batch):
    import lightning

    from preempt.integrations.lightning import PreemptCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            on_batch(callback.guard, batch)
            return self.weight.sum()

        def on_train_epoch_end(self):
            on_batch(callback.guard, None)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback = PreemptCallback(dir=folder)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=EPOCHS, limit_train_batches=limit, callbacks=[callback], **quiet)
    trainer.fit(Model(), loader)


def train(name, loop, options, limit, stops):
    """An undisturbed run, and one that stops after each number of `stops`. An epoch's end counts as well."""
    data, reads = str(Path("data").absolute()), Path("reads")
    streaming_packages.write(name, data)
    first_reads = []

    def attempt(folder, seen, stop_at):
        def on_batch(guard, batch):
            if batch is not None and len(first_reads) == attempts:
                first_reads.append(reads.stat().st_size)
            seen.append(None if batch is None else batch.tolist())
            if stop_at and len(seen) >= stop_at:
                guard.request_stop()

        gc.collect()  # MosaicML's dataset refuses a folder that an earlier one still holds.
        seed(0)
        reads.write_text("")
        attempts, loader = len(first_reads), streaming_packages.loader(name, data, reads=reads, **options)
        with contextlib.suppress(preempt.Preempted):
            globals()[loop](folder, loader, limit, on_batch)

    whole, pieces = [], []
    attempt("whole", whole, None)
    for stop_at in (*stops, None):
        attempt("run", pieces, stop_at)
    Path("result.json").write_text(json.dumps({"whole": whole, "pieces": pieces, "reads": first_reads}))


WORKERS = {"num_workers": 2, "prefetch_factor": 1, "multiprocessing_context": "fork"}
HOW = {
    "alone": ({}, None),
    "workers": (WORKERS, None),
    "persistent": ({**WORKERS, "persistent_workers": True}, None),
    "cut": ({}, 3),
    "cut-workers": (WORKERS, 3),
}
IN_CI = {
    (True, "under_the_guard", "workers"),
    (True, "under_lightning", "alone"),
    (False, "under_lightning", "persistent"),
}
CASES = [
    pytest.param(own, loop, how, marks=() if (own, loop, how) in IN_CI else pytest.mark.soak)
    for own in (True, False)
    for loop in ("under_the_guard", "under_lightning")
    for how in HOW
]


@pytest.mark.parametrize(("own", "loop", "how"), CASES)
@pytest.mark.parametrize("name", ["litdata", "streaming"])
@pytest.mark.soak_cases(keep_one_in=3)
def test_a_stream_resumes_from_its_state(sandbox, name, own, loop, how):
    if not streaming_packages.is_installed(name):
        pytest.skip(f"{name} is not installed")
    options, limit = HOW[how]
    # An epoch has 8 batches. These stop on its last, after it, and twice in the middle of the next.
    stops = (3, 4, 5, 6) if limit else (8, 9, 14, 16, 18)
    job = sandbox.python(*calling(train, name, loop, {**options, "own": own}, limit, stops), preload=PRELOAD)
    assert job.wait(180) == 0, job.output
    result = json.loads((sandbox.folder / "result.json").read_text())
    assert result["pieces"] == result["whole"]
    assert job.output.count("saved step") >= len(stops) - 1
    assert "not bit-exact" not in job.output and "replaying" not in job.output
    # Each worker loads one batch ahead, and up to one more for each is read again.
    assert max(result["reads"]) <= (5 if options else 1) * BATCH, result["reads"]
    if limit is None:
        epochs = [result["whole"][start : start + 8] for start in (0, 9, 18)]
        orders = {tuple(int(sample) for batch in epoch for sample in batch) for epoch in epochs}
        assert [sorted(order) for order in orders] == [list(range(SAMPLES))] * EPOCHS


def mix(kind, workers):
    import litdata

    for folder in "ab":
        streaming_packages.write("litdata", str(Path(folder).absolute()))

    def make():
        streams = [litdata.StreamingDataset(str(Path(folder).absolute()), shuffle=True) for folder in "ab"]
        size, options = (4, {"length": 24}) if kind == "ParallelStreamingDataset" else (10, {"seed": 1})
        dataset = getattr(litdata, kind)(streams, **options)
        return litdata.StreamingDataLoader(dataset, batch_size=size, num_workers=workers)

    assert_exact(epochs_of(make), [9, 12, 13])


@pytest.mark.soak
@pytest.mark.parametrize(
    ("kind", "workers"),
    [("CombinedStreamingDataset", 0), ("CombinedStreamingDataset", 2), ("ParallelStreamingDataset", 0)],
)
def test_a_mix_of_streams_resumes_exactly(sandbox, kind, workers):
    if not streaming_packages.is_installed("litdata"):
        pytest.skip("litdata is not installed")
    job = sandbox.call(mix, kind, workers)
    assert job.wait(180) == 0, job.output


def train_on_ranks(name, own, stop_at, folder):
    torch.distributed.init_process_group("gloo")
    seed(0)
    loader = streaming_packages.loader(name, str(Path("data").absolute()), own=own, reads="reads", **WORKERS)

    def on_batch(guard, batch):
        if batch is not None:
            with Path(f"{folder}-{torch.distributed.get_rank()}.txt").open("a") as file:
                print(batch.tolist(), file=file)
            torch.distributed.barrier()
            if guard.steps + 1 == stop_at:
                guard.request_stop()

    under_the_guard(folder, loader, None, on_batch)


@pytest.mark.soak
@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("name", ["litdata", "streaming"])
def test_two_ranks_resume_their_shares(sandbox, name, own):
    if not streaming_packages.is_installed(name):
        pytest.skip(f"{name} is not installed")
    assert sandbox.call(streaming_packages.write, name, str(sandbox.folder / "data")).wait() == 0
    for stop_at, folder, code in ((None, "whole", 0), (6, "run", 75), (None, "run", 0)):
        ranks = sandbox.ranks(
            *calling(train_on_ranks, name, own, stop_at, folder), env={"LOCAL_WORLD_SIZE": 2}
        )
        assert ranks.wait(120) == [code, code], ranks.output
    for rank in range(2):
        whole, pieces = ((sandbox.folder / f"{folder}-{rank}.txt").read_text() for folder in ("whole", "run"))
        assert pieces == whole


class NeedsSomethingElse(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(4))

    def state_dict(self, shard):
        return {"shard": shard}

    def load_state_dict(self, state):
        raise AssertionError("no state can have been saved")


def test_a_state_that_needs_unknown_arguments_is_replayed(caplog):
    assert_exact(epochs_of(lambda: DataLoader(NeedsSomethingElse(), 2)))
    assert "replaying" in caplog.text


class Numbers(Noisy, IterableDataset):
    first = 0

    def __iter__(self):
        return map(self.__getitem__, range(self.first, self.size))


class KeepsItsPosition(DataLoader):
    done = 0

    def __iter__(self):
        self.dataset.first = self.done
        for batch in super().__iter__():
            self.done += len(batch)
            yield batch
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_subclass_with_a_state_resumes_from_it():
    assert_exact(epochs_of(lambda: KeepsItsPosition(Numbers(5), 2)))
    _, cursor = resumed(lambda: KeepsItsPosition(Numbers(8), 2), 3)
    assert len(list(cursor.open())) == 1 and cursor.loader.dataset.loads == 2
