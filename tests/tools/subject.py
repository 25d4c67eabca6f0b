"""A training script that is right, but for the flaws and variations that its arguments name.

`DEED` may hold a packed function, which the script calls between its steps.
"""

import collections
import contextlib
import copy
import os
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import preempt
from tests.support.processes import unpack

has = set(sys.argv[1:]).__contains__
deed = unpack(os.environ["DEED"]) if "DEED" in os.environ else lambda: None
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def train(epochs, **options):
    if not has("unseeded"):
        torch.manual_seed(rank)
    data = TensorDataset(torch.arange(64.0 * size).sin().view(-1, 4), torch.arange(16.0 * size).cos())
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data, size, rank))
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    ema, scratch = copy.deepcopy(net), copy.deepcopy(net)
    model = torch.nn.parallel.DistributedDataParallel(net) if size > 1 else net
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000 if has("slow-schedule") else 3, 0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5)
    noise, log, count = np.random.default_rng(rank), {}, 0
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "ema": ema}
    state.update(log=log, noise=preempt.per_rank({"noise": noise}))
    with preempt.Guard(**options) as guard:
        if has("cleans"):
            for old in guard.dir.glob("step-*"):
                shutil.rmtree(old)
        if has("wipes"):
            for old in guard.dir.iterdir():
                shutil.rmtree(old) if old.is_dir() else old.unlink()
        if guard.resume(**{name: obj for name, obj in state.items() if not has(f"no-{name}")}):
            assert not has("crashes"), "this script cannot resume"
        if has("late-init"):
            torch.nn.init.zeros_(net[2].bias)
        for _ in guard.epochs(epochs):
            batches = loader if has("unwrapped") else guard.batches(loader)
            for x, y in batches:
                if has("own-count") or has("late-count"):
                    count += 1
                x = x + noise.random() / 10 + (random.random() if has("python-random") else 0)
                optimizer.zero_grad()
                weight = 1 / count if has("own-count") else 1
                scaler.scale(weight * (model(x)[:, 0] - y).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                if not has("idle-schedule"):
                    scheduler.step()
                with torch.no_grad():
                    for mean, now in zip(ema.parameters(), net.parameters(), strict=True):
                        mean.lerp_(now, 0.1)
                if has("clock"):
                    log["time"] = time.time()
                guard.step()
            if has("scratch-copy"):
                scratch.load_state_dict(net.state_dict())
            deed()
            if has("best"):
                torch.save(net.state_dict(), "best.pt")
        if has("late-count"):
            log["count"] = count


class Bundle:
    def __init__(self):
        self.net = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)

    def state_dict(self):
        return {"net": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])

    def fit(self):
        with preempt.Guard() as guard:
            guard.resume(bundle=self)
            while guard.steps < 100:
                self.optimizer.zero_grad()
                self.net(torch.randn(4)).square().sum().backward()
                self.optimizer.step()
                self.schedule.step()
                guard.step()


class Stopwatch:
    def __init__(self):
        self.laps = []

    def add_lap(self):
        self.laps.append(os.times().elapsed + random.SystemRandom().random())


def in_the_style_of_nanogpt():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch, total, losses, seconds, watch = torch.randn(8, 4), 0.0, [], 0.0, Stopwatch()
    with preempt.Guard() as guard:
        guard.resume(model=model, optimizer=optimizer)
        while guard.steps < 100:
            began = time.time()
            loss = model(batch if has("prefetch") else torch.randn(8, 4)).square().mean()
            batch = torch.randn(8, 4)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            seconds += time.time() - began
            losses.append(loss.item())
            if (
                guard.steps >= 10
            ):  # After the stop, so only a second undisturbed run shows that it is a timer.
                watch.add_lap()
            guard.step()


def learn_from_a_replay_buffer():
    """It only collects experience in its first 50 steps."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    replay = collections.deque(maxlen=500)
    with preempt.Guard() as guard:
        left_out = {"replay": preempt.ignore(replay)} if has("ignores") else {}
        guard.resume(model=model, optimizer=optimizer, **left_out)
        while guard.steps < 1000:
            replay.append(torch.rand(2))
            if guard.steps >= 50:
                optimizer.zero_grad()
                model(torch.stack(list(replay))).square().mean().backward()
                optimizer.step()
            guard.step()


def save_by_itself():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    path, done = Path("mine/last.pt"), 0
    with contextlib.suppress(FileNotFoundError):
        saved = torch.load(path)
        done = saved["done"]
        for name, obj in objects.items():
            if not has(f"no-{name}"):
                obj.load_state_dict(saved[name])
    with preempt.Guard() as guard:
        for step in range(done, 100):
            optimizer.zero_grad()
            model(torch.arange(4.0).add(step).sin()).square().sum().backward()
            optimizer.step()
            scheduler.step()
            stop = guard.should_stop()
            deed()
            if stop or step % 2:
                path.parent.mkdir(exist_ok=True)
                torch.save({"done": step + 1, **{k: v.state_dict() for k, v in objects.items()}}, "mine/new")
                os.replace("mine/new", path)
            if stop:
                break


if size > 1:
    dist.init_process_group("gloo", init_method=os.environ.get("MEETING"), rank=rank, world_size=size)
if has("saves-itself"):
    save_by_itself()
elif has("nanogpt"):
    in_the_style_of_nanogpt()
elif has("replay"):
    learn_from_a_replay_buffer()
elif has("bundle"):
    torch.manual_seed(0)
    Bundle().fit()
elif has("two"):
    train(1, dir="first", name="fit")
    train(100, dir="second", name="fit")
elif has("moving-dir"):
    train(100, dir=f"run-{os.getpid()}")
elif has("hands-off"):
    train(100, mode="hands_off")
else:
    train(2 if has("short") else 100, dir="real")
if size > 1:
    dist.destroy_process_group()
