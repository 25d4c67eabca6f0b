"""With `exact=False` nothing is patched, and a run still goes on at its epoch and batch."""

import itertools

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from preempt._data.loops import progress
from tests.data.harness import Attempt, Noisy
from tests.data.renaming import renamed
from tests.data.test_cursor import IN_PROCESS, Resumable, Stream, accelerated, generator, sampled, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total|srun)")
FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}
PERSISTENT = {**FORKED, "persistent_workers": True}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Noisy(12), 2, shuffle=True, **FORKED),
    "persistent workers": lambda: DataLoader(Noisy(12), 2, shuffle=True, **PERSISTENT),
    "workers, with replacement": lambda: sampled(
        data.RandomSampler(range(6), True, 144, generator()), batch_size=24, **FORKED
    ),
    "accelerate, persistent workers": lambda: accelerated(
        DataLoader(Noisy(12), 2, shuffle=True, **PERSISTENT)
    ),
    "stream in workers": lambda: DataLoader(Stream(), **FORKED),
    "resumable in workers": lambda: DataLoader(Resumable(), **FORKED),
}
# These datasets count their own passes, and a replay cannot bring that count back.
LOSES_ITS_COUNT = {"fabric resumable", "torchdata resumable", "torchdata with a short last batch"}


def samples(batch):
    """Which samples these are, without their augmentation."""
    if isinstance(batch, list):
        return torch.as_tensor(batch[0]).tolist()
    batch = torch.as_tensor(batch)
    return (batch[..., 0] if batch.dim() else batch).tolist()


def script_of(make):
    def script(run):
        loader = make()
        for epoch in run.epochs(2):
            for index, batch in run.batches(loader).enumerate():
                torch.rand(())
                run.trace.append((epoch, index, samples(batch)))
                run.step()

    return script


@pytest.mark.parametrize("kind", IN_PROCESS | WITH_WORKERS)
@pytest.mark.soak_cases(keep_one_in=3)
def test_no_sample_is_repeated_or_lost(kind, caplog):
    script = script_of((IN_PROCESS | WITH_WORKERS)[kind])
    whole = Attempt(stop_at="all", exact=False).run(script)
    for point in (1, -3) if kind in WITH_WORKERS else range(len(whole.checkpoints)):
        assert Attempt(whole.checkpoints[point], exact=False).run(script).trace == whole.trace, point
    assert bool(warnings_in(caplog)) == (kind in LOSES_ITS_COUNT)


@pytest.mark.parametrize("written_exact", [True, False])
@pytest.mark.parametrize(
    "kind",
    [
        *(
            "generator",
            "replacement",
            "distributed",
            "in place",
            "stream",
            "resumable with a short last batch",
        ),
        *("torchdata map", "torchdata resumable", "accelerate", "fabric"),
        *("workers", "persistent workers", "workers, with replacement"),
    ],
)
@pytest.mark.soak_cases(keep_one_in=3)
def test_a_checkpoint_opens_with_the_other_setting_and_its_epoch_goes_on(kind, written_exact):
    script = script_of((IN_PROCESS | WITH_WORKERS)[kind])
    whole = Attempt(stop_at="all", exact=written_exact).run(script)
    for checkpoint in whole.checkpoints[1::7] if kind in WITH_WORKERS else whole.checkpoints:
        trace = Attempt(checkpoint, exact=not written_exact).run(script).trace
        epoch = checkpoint[1][-1][0]
        assert [row[:2] for row in trace] == [row[:2] for row in whole.trace]
        assert [row for row in trace if row[0] <= epoch] == [row for row in whole.trace if row[0] <= epoch]


def test_an_epoch_goes_on_after_an_upgrade_that_takes_a_private_name(monkeypatch, caplog):
    monkeypatch.setattr("preempt._base.private_names._said", set())
    script = script_of(WITH_WORKERS["persistent workers"])
    whole = Attempt(stop_at="all").run(script)
    with renamed("_get_iterator", ("torch.utils.data",)):
        assert Attempt(whole.checkpoints[1]).run(script).trace[:6] == whole.trace[:6]
    assert caplog.text.count("lacks DataLoader._get_iterator") == 1


def test_the_loader_torch_and_ddp_are_left_alone(monkeypatch):
    class Watched(DataLoader):
        def _get_iterator(self):
            made.append((self, dict(vars(self)), iterator := super()._get_iterator()))
            return iterator

    def script(run):
        assert _BaseDataLoaderIter.__init__ is init
        assert [batch.item() for batch in itertools.islice(run.batches(loader), 2)] == [0, 1]

    monkeypatch.setattr(progress, "fix_buckets", lambda _: pytest.fail("DDP's buckets were fixed"))
    made, init, loader = [], _BaseDataLoaderIter.__init__, Watched(range(4))
    fields = dict(vars(loader))
    Attempt(exact=False).run(script)
    ((maker, fields_then, iterator),) = made
    assert maker is loader and fields_then == fields
    assert "fetch" not in vars(iterator._dataset_fetcher)
