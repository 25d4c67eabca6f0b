"""Streams of Hugging Face `datasets`, bare and wrapped."""

import copy
import functools
import itertools
import json
import logging
import pickle

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

from preempt._data.cursor import Cursor
from preempt._data.loaders import datasets_streams
from tests.data.harness import Attempt, assert_exact
from tests.data.test_cursor import epochs_of, on_fabric, resumed, stateful_loader, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total)")
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = {**WORKERS, "persistent_workers": True}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@functools.cache
def table(count, first, column):
    return datasets.Dataset.from_dict({column: range(first, first + count)}).to_iterable_dataset(4)


def rows(count=12, first=0, column="id"):
    return copy.deepcopy(table(count, first, column))


def generated(count=12, first=0, column="id"):
    """The same without Arrow, for which most stages have other code."""

    def generate(shards):
        yield from ({column: first + shard * count // 4 + i} for shard in shards for i in range(count // 4))

    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": list(range(4))})


def shuffled():
    return rows().shuffle(seed=0, buffer_size=6)


class Wrapper(IterableDataset):
    """Passes on the stream's state but not the epoch, and counts its own passes."""

    def __init__(self, stream):
        self.stream, self.done = stream, 0

    def __iter__(self):
        yield from ({"id": row["id"] + 100 * self.done} for row in self.stream)
        self.done += 1

    def state_dict(self):
        return {"stream": self.stream.state_dict(), "done": self.done}

    def load_state_dict(self, state):
        self.stream.load_state_dict(state["stream"])
        self.done = state["done"]


class Repeats(Wrapper):
    def __iter__(self):
        while self.done < 2:
            yield from super().__iter__()
        self.done = 0


class SetsEpochs(Wrapper):
    def __iter__(self):
        while self.done < 2:
            yield from super().__iter__()
            self.stream.set_epoch(self.done % 2)
        self.done = 0


class Pickles(Wrapper):
    def state_dict(self):
        return {"stream": pickle.dumps(self.stream.state_dict())}

    def load_state_dict(self, state):
        self.stream.load_state_dict(pickle.loads(state["stream"]))

    def __iter__(self):
        return iter(self.stream)


class ReadsOn(Wrapper):
    """Each pass takes the next four samples."""

    def __init__(self, stream):
        super().__init__(stream)
        self.iterator = None

    def __iter__(self):
        self.iterator = self.iterator or iter(self.stream)
        while self.done < 4:
            self.done += 1
            yield next(self.iterator)
        self.done = 0


def hidden(stream):
    class Hides(IterableDataset):
        def __iter__(self):
            return iter(stream)

        def state_dict(self):
            return stream.state_dict()

        def load_state_dict(self, state):
            stream.load_state_dict(state)

    return Hides()


def doubled(batch):
    return {"id": [value + half for value in batch["id"] for half in (0, 50)]}


STAGES = {
    "plain": lambda make: make(),
    "map": lambda make: make().map(lambda row, index: {"at": index}, with_indices=True),
    "batched map": lambda make: make(8).map(doubled, batched=True, batch_size=3),
    "filter": lambda make: make().filter(lambda row: row["id"] % 3),
    "batched filter": lambda make: make().filter(lambda b: [i % 3 > 0 for i in b["id"]], batched=True),
    "batch": lambda make: make(24).batch(2),
    "skip and take": lambda make: make(16).skip(2).take(11),
    "repeat": lambda make: make(8).repeat(2),
    "format": lambda make: make().select_columns("id").with_format("torch"),
    "cast": lambda make: make().cast(datasets.Features(id=datasets.Value("float32"))),
    "every other row": lambda make: split_dataset_by_node(make(24), 1, 3),
    "concatenated": lambda make: datasets.concatenate_datasets([make(8), make(8, 20)]),
    "side by side": lambda make: datasets.concatenate_datasets([make(), make(column="b")], axis=1),
    "interleaved": lambda make: datasets.interleave_datasets([make(8), make(8, 20)]),
    "mixed": lambda make: datasets.interleave_datasets(
        [make(8), make(8, 20)], [0.6, 0.4], seed=0, stopping_strategy="all_exhausted"
    ),
    "shuffled, then mapped": lambda make: make().shuffle(seed=0, buffer_size=6).map(lambda row: row),
}


@pytest.mark.soak
@pytest.mark.parametrize("how", [{}, WORKERS], ids=["in process", "workers"])
@pytest.mark.parametrize("make", [rows, generated])
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_resumes_exactly(stage, make, how, caplog):
    script = epochs_of(lambda: DataLoader(STAGES[stage](make), batch_size=2, **how))
    assert_exact(script, points=[0, 2, 7, 9] if how else None)
    assert not warnings_in(caplog)


LOADERS = {
    "shuffled": lambda **how: DataLoader(shuffled(), 3, **how),
    "shuffled in a wrapper": lambda **how: DataLoader(Wrapper(shuffled()), 3, **how),
    "shuffled in a StatefulDataLoader": lambda **how: stateful_loader(shuffled(), 3, **how),
    "shuffled in both": lambda **how: stateful_loader(Wrapper(shuffled()), 3, **how),
    "in a wrapper": lambda **how: DataLoader(Wrapper(rows()), 3, **how),
    "plain": lambda **how: DataLoader(rows(), 3, **how),
    "concatenated": lambda **how: DataLoader(datasets.concatenate_datasets([rows(4), rows(8, 20)]), 3, **how),
}
IN_PROCESS = {
    **LOADERS,
    "bare": lambda: rows(4).shuffle(seed=0),
    "under Fabric": lambda: on_fabric(DataLoader(shuffled(), 3)),
    "in both": lambda: stateful_loader(Wrapper(rows()), 3),
    "repeated by a wrapper": lambda: DataLoader(Repeats(rows(8)), 3),
    "with a wrapper's epochs": lambda: DataLoader(SetsEpochs(rows(8)), 3),
    "with a pickled state": lambda: DataLoader(Pickles(shuffled()), 3),
    "out of sight": lambda: DataLoader(hidden(shuffled()), 3),
}


@pytest.mark.parametrize("kind", IN_PROCESS)
@pytest.mark.soak_cases(keep_one_in=2)
def test_a_stream_resumes_exactly(kind, caplog):
    assert_exact(epochs_of(IN_PROCESS[kind]), points=[8, 4, 5])
    assert not warnings_in(caplog)


USUAL = {("shuffled", False), ("shuffled", True), ("shuffled in a wrapper", True), ("concatenated", False)}


@pytest.mark.parametrize(
    ("kind", "persistent"),
    [
        pytest.param(*case, marks=() if case in USUAL else pytest.mark.soak)
        for case in itertools.product(LOADERS, (False, True))
    ],
)
def test_a_stream_in_workers_resumes_exactly(kind, persistent, caplog):
    how = PERSISTENT if persistent else WORKERS
    assert_exact(epochs_of(lambda: LOADERS[kind](**how)), points=[5, 4])
    assert not warnings_in(caplog)


def test_a_wrapper_may_read_on_from_the_last_pass_unless_the_stream_is_shuffled(caplog):
    def script(stream):
        return epochs_of(lambda: DataLoader(ReadsOn(stream()), 2))

    assert_exact(script(rows), points=[2, 5])  # Between the epochs.
    assert not warnings_in(caplog)
    Attempt().run(script(shuffled))
    (message,) = warnings_in(caplog)
    assert "reads on from the last pass" in message


def test_a_shuffled_stream_of_files_gives_each_sample_once(tmp_path):
    files = [tmp_path / f"{shard}.jsonl" for shard in range(4)]
    for shard, file in enumerate(files):
        file.write_text("\n".join(json.dumps({"id": shard * 50 + row}) for row in range(50)))
    stream = datasets.IterableDataset.from_json(list(map(str, files)))
    before, cursor = resumed(lambda: DataLoader(stream.shuffle(seed=0, buffer_size=60), 10), 3)
    ids = torch.cat([batch["id"] for batch in (*before, *cursor.open())]).tolist()
    assert sorted(ids) == list(range(200)) != ids


@pytest.mark.parametrize("how", [{}, WORKERS], ids=["in process", "workers"])
def test_a_checkpoint_that_holds_a_shuffled_streams_own_state_is_replayed(how, monkeypatch):
    script = epochs_of(lambda: DataLoader(shuffled(), 3, **how))
    with monkeypatch.context() as patch:  # As version 0.1.0 saved it.
        patch.setattr(datasets_streams, "is_complete", lambda *_: True)
        (saved,) = Attempt(stop_at=7).run(script).checkpoints
    assert saved[2]["loaders"]["train"]["pass"]["own"]
    assert Attempt(saved).run(script).trace == Attempt().run(script).trace


def test_a_whole_state_spares_the_replay_and_the_stream_is_left_as_it_was(caplog):
    read = []
    _, cursor = resumed(lambda: DataLoader(generated().map(lambda row: read.append(row["id"]) or row), 3), 3)
    stream, fields = cursor.loader.dataset, set(vars(cursor.loader.dataset))
    read.clear()
    with caplog.at_level(logging.INFO, "preempt"):
        list(cursor.open())
    assert (read, caplog.messages) == ([9, 10, 11], [])
    assert set(vars(stream)) == fields and len(list(stream)) == 12


def test_persistent_workers_leave_the_order_that_the_ranks_share():
    class Stateless(IterableDataset):
        def __init__(self):
            self.stream = shuffled()

        def __iter__(self):
            return iter(self.stream)

    bare, cursor = DataLoader(Stateless(), 3, **WORKERS), Cursor(DataLoader(Stateless(), 3, **PERSISTENT))
    passes = list(bare), list(cursor.open()), list(cursor.open())
    orders = [torch.cat([batch["id"] for batch in each]) for each in passes]
    cursor.close()
    assert orders[0].tolist() == orders[1].tolist() == orders[2].tolist()
