"""A loader whose data comes from the model has the same data after a stop, although the weights are newer."""

import pytest

from preempt._script.state import made_data
from preempt.errors import PreemptError
from tests.script.stopping import Job, assert_exact, guarded

ABOVE = """
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler

def scores():
    return (50 * model(X)).detach().squeeze().sin()

class Picked(Dataset):
    def __init__(self, scores):
        self.rows = [(f"row {i}", i, float(score)) for i, score in enumerate(scores) if score > -0.5]
        self.count = len(self.rows)
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        return X[self.rows[index][1]] * self.rows[index][2]

def train_on(batch):
    learn(batch[0] * batch[1][:, None] if isinstance(batch, list | tuple) else batch, guard)
    guard.step()
"""
LOADERS = {
    "pseudo-labels": "DataLoader(TensorDataset(X, scores()), 4, shuffle=True)",
    "hardest samples": "DataLoader(Subset(X, scores().argsort()[:8].tolist()), 4)",
    "a number of samples that varies": "DataLoader(X[scores() > -0.5], 4, shuffle=True)",
    "weights of a sampler": "DataLoader(X, 4, sampler=WeightedRandomSampler(scores().abs() ** 4, 12))",
    "a list of batches": "list(zip(X.split(4), scores().split(4)))",
    "a tuple of batches": "(X * scores()[:, None]).split(4)",
    "a dataset of the user's": "DataLoader(ConcatDataset([X, Picked(scores())]), 8, shuffle=True)",
}
LOOPS = {
    "in each epoch": """
        for epoch in guard.epochs(2):
            for batch in guard.batches(LOADER):
                train_on(batch)
        """,
    "in each round": """
        for turn in range(2):
            loader = LOADER
            for epoch in guard.epochs(2):
                for batch in guard.batches(loader):
                    train_on(batch)
        """,
}


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("loader", LOADERS)
def test_data_from_the_model_comes_back(loader, loops, tmp_path):
    assert_exact(tmp_path, guarded(LOOPS[loops].replace("LOADER", LOADERS[loader]), ABOVE))


def test_it_comes_back_in_workers_and_in_the_second_loader_of_a_zip(tmp_path):
    loops = """
        for epoch in guard.epochs(2):
            pseudo = DataLoader(TensorDataset(X, scores()), 4, num_workers=1)
            for x, batch in zip(guard.batches(loader), guard.batches(pseudo, name="pseudo")):
                train_on([x + batch[0], batch[1]])
        """
    assert_exact(tmp_path, guarded(loops, ABOVE), stops=[2, 4])


def test_active_learning_labels_the_same_samples(tmp_path):
    loops = """
        for turn in range(3):
            loader = DataLoader(X[result], 2)
            for epoch in guard.epochs(2):
                for batch in guard.batches(loader):
                    train_on(batch)
            result += [i for i in scores().argsort().tolist() if i not in result][:2]
        """
    assert len(assert_exact(tmp_path, guarded(loops, ABOVE + "result = [0, 1]"))) == 8


def test_data_that_is_too_large_is_refused_only_if_it_differs(tmp_path, monkeypatch):
    monkeypatch.setattr(made_data, "_MOST_BYTES", 100)  # The labels have 48 bytes, and the inputs 192.

    def script(data):
        return guarded(LOOPS["in each epoch"].replace("LOADER", f"DataLoader({data}, 4)"), ABOVE)

    assert_exact(tmp_path, script("TensorDataset(X * 2, scores())"), stops=[2, 4])
    job = Job(tmp_path, script("X * scores()[:, None]"))
    job.run(4)
    with pytest.raises(PreemptError, match=r"has made other data for train\.dataset"):
        job.run()
    assert job.steps() == 4 and job.run(PREEMPT_ON_CHANGE="continue")


def test_a_path_in_a_dataset_stays_that_of_the_new_node(tmp_path):
    loops = """
        for epoch in guard.epochs(2):
            data = Picked(scores())
            data.files = [(os.environ["NODE"], float(score)) for score in scores()]
            for batch in guard.batches(DataLoader(data, 2)):
                train_on(batch)
                result = data.files[0][0]
                print(result, file=open("seen", "a"))
        """
    job = Job(tmp_path, guarded(loops, ABOVE))
    job.run(1, NODE="/first/file")
    assert job.run(NODE="/second/file")["files"]["seen"].split()[:2] == ["/first/file", "/second/file"]


def test_a_new_batch_size_applies_at_once(tmp_path):
    loops = LOOPS["in each round"].replace(
        "LOADER", "DataLoader(X * scores()[:, None], int(os.environ['SIZE']))"
    )
    job = Job(
        tmp_path, guarded(loops.replace("train_on(batch)", "result = len(batch); train_on(batch)"), ABOVE)
    )
    job.run(7, SIZE=4)
    assert job.run(SIZE=2)["result"] == 2


def test_a_new_loader_over_old_data_adds_nothing_to_the_checkpoint(tmp_path):
    above = ABOVE + "big = torch.randn(100_000, 4)"
    loops = LOOPS["in each epoch"].replace("LOADER", "DataLoader(big[:90_000], 30_000, shuffle=True)")
    job = Job(tmp_path, guarded(loops, above))
    job.run(2)
    assert sum(path.stat().st_size for path in job.folder.glob("run/step-2/*/*")) < 200_000
