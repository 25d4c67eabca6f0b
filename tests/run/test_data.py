"""The data is part of a training's identity: other data is refused, and the same data never is."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset, random_split

from preempt import Guard, Preempted, PreemptError
from tests.run.starts import stop_once

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows, self.generator, self.cache, self.reads = rows, np.random.default_rng(), {}, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.cache.setdefault(index, self.rows[index]) + self.generator.random() + random.random()


class Usual(Dataset):
    def __init__(self, rows):
        self.x, self.y = rows.unbind(1)[:2]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x, y = self.x[index], self.y[index]
        return x, y


class OnDisk(Dataset):
    def __init__(self, path, rows):
        np.save(path, np.repeat(rows.numpy(), 100, axis=1))
        self.path = path

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return np.load(self.path)[index]


def of_hugging_face(rows):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"x": rows.tolist()}).with_format("torch")


def fold(number):
    return [index for index in range(len(X)) if index % 4 != number]


DATA = {
    "tensor": lambda n: DataLoader(X + n, 4),
    "labels": lambda n: DataLoader(TensorDataset(X, torch.arange(40) % (2 + n)), 4),
    "order": lambda n: DataLoader(X.roll(n, 0), 4),
    "length": lambda n: DataLoader(range(40 + n), 4),
    "subset": lambda n: DataLoader(Subset(X, fold(n)), 4),
    "sampler": lambda n: DataLoader(X, 4, sampler=SubsetRandomSampler(fold(n))),
    "list of batches": lambda n: list((X * (1 + n)).split(4)),
    "list of dicts": lambda n: DataLoader([{"text": f"sample {i + n}"} for i in range(40)], 4),
    "the user's class": lambda n: DataLoader(Augmented(X.numpy() * (1 - 2 * n)), 4),
    "attributes with the names of locals": lambda n: DataLoader(Usual(X.roll(n, 0)), 4),
    "one prompt": lambda n: DataLoader([[7] * 30 + [index + n] for index in range(40)], 4),
    "equal file names": lambda n: DataLoader([f"/data/case-{index + n}/image.nii" for index in range(40)], 4),
    "a file": lambda n: DataLoader(OnDisk("data.npy", X + n), 4),
    "datasets": lambda n: DataLoader(of_hugging_face(X).select(fold(n)), 4),
}


def train(make_loader, *, when="above", **options):
    """Is stopped once, in its second epoch. Returns the step at which this attempt began."""
    loader = make_loader() if when == "above" else None
    with Guard(**options) as guard:
        guard.resume(state={})
        began_at = guard.steps
        loader = make_loader() if when == "below" else loader
        for _ in guard.epochs(2):
            for _ in guard.batches(loader):
                stop_once(guard, 11)
                guard.step()
    return began_at


@pytest.mark.parametrize("when", ["above", "below"])
@pytest.mark.parametrize("kind", DATA)
def test_other_data_is_refused_and_the_same_data_goes_on(starts, kind, when):
    with starts():
        train(lambda: DATA[kind](0), when=when)
    with starts(), pytest.raises(PreemptError, match=r"another training: the data in loader"):
        train(lambda: DATA[kind](1), when=when)
    with starts():
        began_at = train(lambda: DATA[kind](0), when=when)
    assert began_at == 11


def test_batches_that_are_cut_from_a_tensor_in_the_loop(starts):
    def script(features):
        with Guard(dir="run") as guard:
            guard.resume(state={})
            for _ in guard.epochs(2):
                for _ in guard.batches(features.split(4)):
                    guard.step()

    script(X.clone())
    starts.new_process()
    with pytest.raises(PreemptError, match="the data in features in script"):
        script(-X)


def test_batches_that_the_script_cuts_by_hand(starts):
    def script(features):
        with Guard(dir="run") as guard:
            guard.resume(state={})
            for first in guard.batches(range(0, len(features), 4)):
                features[first : first + 4].sum()
                guard.step()

    script(X.clone())
    starts.new_process()
    with pytest.raises(PreemptError, match="the data in features in script"):
        script(X.flip(0))


def test_a_loop_that_shows_us_no_loader(starts):
    def script(number):
        dataset = Subset(X, fold(number))
        with Guard(dir="run") as guard:
            guard.resume(state={})
            while guard.steps < len(dataset):
                guard.step()

    script(0)
    starts.new_process()
    with pytest.raises(PreemptError, match=r"the data in dataset\.indices"):
        script(1)


def test_a_split_without_a_seed_is_refused_with_the_seed_that_repeats_it(starts):
    def split():
        return DataLoader(random_split(X, [32, 8])[0], 4)

    seed = torch.seed()
    with pytest.raises(Preempted):
        train(split, dir="run")
    torch.seed()
    starts.new_process()
    with pytest.raises(PreemptError, match=rf"begin it with torch.manual_seed\({seed}\)"):
        train(split, dir="run")
    torch.manual_seed(seed)
    assert train(split, dir="run") == 11


def test_rounding_and_a_copy_on_another_node_are_the_same_data(starts):
    began = []
    for node, error in (("a", 0.0), ("b", 1e-3)):
        shutil.rmtree("a", ignore_errors=True)
        Path(node).mkdir()
        rows = [(f"{node}/{index}.png", X[index] * (1 + error * torch.randn(3))) for index in range(len(X))]
        with starts():
            began.append(train(lambda rows=rows: DataLoader(rows, 4)))
    assert began == [11]


def test_data_that_each_epoch_picks_anew_is_not_refused(starts):
    ended = []
    for _ in range(2):
        with starts(), Guard() as guard:
            guard.resume(state={})
            for epoch in guard.epochs(3):
                loader = DataLoader(Subset(X, fold(epoch)), 10)
                for _ in guard.batches(loader):
                    stop_once(guard, 3)
                    guard.step()
            ended.append(guard.steps)
    assert ended == [9]


def test_looking_at_the_data_reads_no_sample_and_moves_no_generator(starts):
    dataset = Augmented(X)
    before = dataset.generator.bit_generator.state, random.getstate(), torch.get_rng_state().tolist()
    with Guard() as guard:
        guard.resume(state={})
        after = dataset.generator.bit_generator.state, random.getstate(), torch.get_rng_state().tolist()
    assert after == before and not dataset.reads
    assert "dataset.rows" in (guard.dir / "run.json").read_text()
