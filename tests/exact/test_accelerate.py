"""A loop of the user's own on Accelerate, under the plain guard."""

import importlib.util
import json

import pytest

SCRIPT = """
import json, os, random, signal, sys
import accelerate, numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset
import preempt


class Augmented(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, torch.randn(5) + random.random() + np.random.normal()


folder, workers, stop_at = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
accelerator = accelerate.Accelerator(cpu=True)
accelerate.utils.set_seed(0, device_specific=True)
model = nn.Sequential(nn.Linear(5, 9), nn.Dropout(), nn.Linear(9, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
how = dict(num_workers=workers, persistent_workers=True, multiprocessing_context="fork") if workers else {}
loader = DataLoader(Augmented(), 3, shuffle=True, **how)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
seen = []
try:
    with preempt.Guard(dir=folder) as guard:
        guard.resume(model=model, optimizer=optimizer)
        for epoch in guard.epochs(3):
            for indices, x in guard.batches(loader):
                seen += indices.tolist()
                optimizer.zero_grad()
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                if guard.steps + 1 == stop_at:
                    os.kill(os.getpid(), signal.SIGUSR2)
                guard.step()
finally:
    weights = torch.cat([p.flatten() for p in model.parameters()]).tolist()
    with open(f"{folder}-{accelerator.process_index}.json", "w") as file:
        json.dump({"seen": seen, "weights": weights}, file)
dist.destroy_process_group()
"""


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_prepared_loader_resumes_exactly_on_two_ranks(sandbox, workers):
    script = sandbox.folder / "job.py"
    script.write_text(SCRIPT)

    def run(folder, stop_at=0):
        ranks = sandbox.ranks(script, folder, workers, stop_at, preload=("accelerate",))
        assert ranks.wait() == [75 if stop_at else 0] * 2, ranks.output
        return [json.loads((sandbox.folder / f"{folder}-{rank}.json").read_text()) for rank in range(2)]

    whole = run("whole")
    assert set(whole[0]["seen"][:12] + whole[1]["seen"][:12]) == set(range(22))
    attempts = [run("run", stop_at) for stop_at in (4, 6, 0)]  # An epoch's last step, then the middle of one.
    for rank in range(2):
        assert [len(attempt[rank]["seen"]) for attempt in attempts] == [12, 6, 18]
        assert [index for attempt in attempts for index in attempt[rank]["seen"]] == whole[rank]["seen"]
        assert attempts[-1][rank]["weights"] == whole[rank]["weights"]
