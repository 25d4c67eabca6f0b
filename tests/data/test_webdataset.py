"""WebDataset's pipelines, over real shards."""

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from preempt.errors import ConfigError
from tests.data.harness import Attempt, assert_exact
from tests.data.test_cursor import epochs_of, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:.*worker processes in total")
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = {**WORKERS, "persistent_workers": True}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("shards") / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with wds.TarWriter(path) as writer:
            for index in range(3):
                writer.write({"__key__": f"{number}_{index}", "txt": "text"})
    return paths


def keys(*stages):
    return wds.DataPipeline(*stages, wds.tarfile_to_samples(), wds.to_tuple("__key__"))


def shuffled(shards, seed=1):
    samples = keys(wds.SimpleShardList(shards), wds.detshuffle(4, seed=seed), wds.split_by_worker)
    return samples.compose(wds.detshuffle(6, seed=seed))


def resampled(shards):
    return keys(wds.ResampledShards(shards, deterministic=True))


def fluent(shards, **options):
    return wds.WebDataset(shards, **{"shardshuffle": False, **options}).to_tuple("__key__")


IN_PROCESS = {
    "bare": lambda shards: shuffled(shards).compose(wds.batched(4)),
    "in a DataLoader": lambda shards: DataLoader(shuffled(shards), 4),
    "repeated in an epoch": lambda shards: wds.WebLoader(shuffled(shards), 6).with_epoch(3),
    "resampled": lambda shards: wds.WebLoader(resampled(shards), 4).with_epoch(3),
    "fluent": lambda shards: DataLoader(
        fluent(shards, shardshuffle=4, detshuffle=True).shuffle(4, seed=0), 4
    ),
}
IN_WORKERS = {
    "DataLoader": lambda shards: DataLoader(shuffled(shards), 3, **PERSISTENT),
    "WebLoader": lambda shards: wds.WebLoader(shuffled(shards), 3, **PERSISTENT),
    "resampled": lambda shards: wds.WebLoader(resampled(shards).with_epoch(6), 3, **PERSISTENT),
}


def orders(whole, batches):
    digests = [digest for _, digest, _ in whole.trace]
    return {tuple(digests[start : start + batches]) for start in range(0, len(digests), batches)}


@pytest.mark.parametrize("kind", IN_PROCESS)
@pytest.mark.soak_cases(keep_one_in=2)
def test_each_epoch_resumes_in_its_own_order(kind, shards, caplog):
    assert len(orders(assert_exact(epochs_of(lambda: IN_PROCESS[kind](shards))), 3)) > 1
    assert not warnings_in(caplog)


@pytest.mark.parametrize("kind", IN_WORKERS)
def test_so_it_does_in_persistent_workers(kind, shards, caplog):
    assert len(orders(assert_exact(epochs_of(lambda: IN_WORKERS[kind](shards)), points=[9, 11]), 4)) == 3
    assert not warnings_in(caplog)


def test_a_pipeline_that_is_built_for_each_epoch_does_not_take_over_the_count(shards, caplog):
    def script(run):
        for epoch in run.epochs(3):
            for batch in run.batches(DataLoader(shuffled(shards, seed=epoch), 6)):
                run.note(batch)
                run.step()

    assert_exact(script)
    assert not warnings_in(caplog)


def test_a_position_without_the_counts_resumes_from_the_first_epoch(shards):
    script = epochs_of(lambda: DataLoader(shuffled(shards), 4))
    (saved,) = Attempt(stop_at=2).run(script).checkpoints
    loader = saved[2]["loaders"]["train"]
    for counts in (
        loader["now"],
        loader["origin"],
        *(loader["pass"][at]["owned"] for at in ("opened", "first")),
    ):
        counts.clear()  # As version 0.1.0 saved it.
    assert Attempt(saved).run(script).trace == Attempt().run(script).trace


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda shards: DataLoader(fluent(shards).shuffle(4)), "wds.detshuffle"),
        (lambda shards: wds.WebLoader(fluent(shards)).shuffle(4), "wds.detshuffle"),
        (lambda shards: fluent(shards, resampled=True).with_epoch(2), "deterministic=True"),
    ],
)
def test_an_order_that_cannot_come_back_is_refused_before_the_first_step(make, fix, shards, caplog):
    script, run = epochs_of(lambda: make(shards)), Attempt()
    with pytest.raises(ConfigError, match=fix):
        run.run(script)
    assert not run.steps
    # The refusal's other way out, and a run that is under way already, get a warning.
    (saved,) = Attempt(stop_at=1, exact=False).run(script).checkpoints
    assert Attempt(saved, stop_at=1).run(script).steps == 2
    assert [fix in message for message in warnings_in(caplog)].count(True) == 2


def test_shuffles_that_may_go_uncounted_are_named(shards, caplog):
    Attempt(stop_at=1).run(epochs_of(lambda: wds.WebLoader(shuffled(shards).with_epoch(2), **PERSISTENT)))
    (message,) = warnings_in(caplog)
    assert "with_epoch() on the" in message
