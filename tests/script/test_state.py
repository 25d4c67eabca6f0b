"""State that nobody has listed comes back after a stop."""

import collections
import itertools
import logging
import os
import pickle
import signal
import time

import pytest
import torch

import preempt
from preempt._run import history
from preempt._script.state import snapshot
from preempt.errors import CheckpointError, ConfigError, PreemptError
from tests.script.stopping import Job, assert_exact, guarded

EPOCHS = """
for epoch in guard.epochs(3):
    {top}
    for x in guard.batches(loader):
        loss = learn(x, guard)
        {step}
        guard.step()
    {end}
"""
METER = """
class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
"""


def in_epochs(above="", *, top="pass", step="pass", end="pass", result="None"):
    return guarded(EPOCHS.format(top=top, step=step, end=end), above, f"result = {result}")


STATES = {
    "scheduler": in_epochs(
        "scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.1)",
        end="scheduler.step()",
        result="optimizer.param_groups[0]['lr']",
    ),
    "chained schedulers": in_epochs(
        """
        S = torch.optim.lr_scheduler
        stages = [S.LambdaLR(optimizer, lambda n: n / 4), S.StepLR(optimizer, 2)]
        scheduler = S.SequentialLR(optimizer, stages, [4])
        """,
        step="scheduler.step()",
    ),
    "plateau": in_epochs(
        "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)",
        step="plateau.step(1.0)",
    ),
    "averaged model": in_epochs(
        "ema = torch.optim.swa_utils.AveragedModel(model)", step="ema.update_parameters(model)", result="ema"
    ),
    "average through data": in_epochs(
        "ema = copy.deepcopy(model); big = torch.zeros(100_000)",
        step="[e.data.lerp_(p.data, 0.1) for e, p in zip(ema.parameters(), model.parameters())]; "
        "big.data[guard.steps + 70_001] = loss",
        result="ema, big.sum()",
    ),
    "average in a dict": in_epochs(
        "shadow = {k: v.clone() for k, v in model.state_dict().items()}",
        step="shadow.update({k: 0.9 * shadow[k] + v for k, v in model.state_dict().items()})",
        result="shadow",
    ),
    "scaler": in_epochs(
        "scaler = torch.amp.GradScaler('cpu', growth_interval=2)",
        step="scaler.scale(model(x).sum()).backward(); scaler.step(optimizer); scaler.update()",
        result="scaler.get_scale()",
    ),
    "second optimizer": in_epochs(
        "critic = torch.nn.Linear(4, 1); adam = torch.optim.Adam(critic.parameters())",
        step="adam.zero_grad(); critic(x).square().sum().backward(); adam.step()",
        result="critic",
    ),
    "optimizer made in the loop": in_epochs(
        "adam = None",
        top="adam = torch.optim.Adam(model.parameters()) if epoch == 1 else adam",
        step="adam and adam.step()",
    ),
    "best loss": in_epochs(
        "best = float('inf')",
        end="if epoch + 1 < best: best = epoch + 1; torch.save(model.state_dict(), 'best.pt')",
    ),
    "best weights that alias the model at first": in_epochs(
        "best = model.state_dict()",
        end="if epoch == 0: best = copy.deepcopy(model.state_dict())",
        result="best",
    ),
    "best model with no first value": in_epochs(
        end="if epoch == 0: best = copy.deepcopy(model)", result="best"
    ),
    "weights that were never copied": in_epochs(
        end="if epoch == 0: best = model.state_dict()", result="best"
    ),
    "meter": in_epochs(METER + "meter = Meter()", step="meter.add(loss)", result="vars(meter)"),
    "meters made on demand": in_epochs(
        METER + "meters = collections.defaultdict(Meter)",
        step="meters[guard.steps % 4].add(loss)",
        result="{key: vars(meter) for key, meter in meters.items()}",
    ),
    "slots and class attributes": in_epochs(
        """
        class Slim:
            __slots__ = ("seen",)
            calls = 0
        slim = Slim(); slim.seen = 0
        """,
        step="slim.seen += 1; Slim.calls += 2",
        result="slim.seen, Slim.calls",
    ),
    "closure": in_epochs(
        """
        def make():
            count = 0
            def bump():
                nonlocal count
                count += 1
                return count
            return bump
        bump = make()
        """,
        step="bump()",
        result="bump()",
    ),
    "replay buffer": in_epochs(
        """
        Transition = collections.namedtuple("Transition", "x reward")
        replay = collections.deque(maxlen=5)
        """,
        step="replay.append(Transition(x.numpy(), loss)); "
        "learn(torch.tensor(random.choice(replay).x), guard)",
        result="replay, replay[0].reward",
    ),
    "large buffer with few rows written": in_epochs(
        "rows = np.zeros((100_000, 4)); other = np.zeros((100_000, 4))\ndef put(into, at): into[at] = at + 1",
        step="rows[50_001 + guard.steps, 2] = loss; put(other, guard.steps)",
        result="rows.sum(), other.sum()",
    ),
    "long history": in_epochs(
        "history = [{'n': n} for n in range(3000)]",
        step="history.append({'n': loss}); history[1501]['n'] += 1",
        result="history",
    ),
    "shared lists": in_epochs(
        "everything = []",
        top="current = []; everything.append(current)",
        step="current.append(loss)",
        result="everything",
    ),
    "generators": in_epochs(
        "a, b, c = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0); drawn = []",
        top="scale = a.random() + b.random() + torch.rand((), generator=c).item()",
        step="drawn.append((scale, a.random(), b.random(), torch.rand((), generator=c).item()))",
        result="drawn",
    ),
    "unfrozen layer": in_epochs(
        "model[0].requires_grad_(False)", top="if epoch == 1: model[0].requires_grad_(True)"
    ),
    "attribute of the model": in_epochs(top="if epoch == 1: model[1].p = 0.5; model[2].eval()"),
    "hidden state": in_epochs(
        top="hidden = torch.zeros(300_000)",
        step="hidden = hidden + loss",
        end="print(hidden)",
        result="hidden.sum()",
    ),
    "values of many types": in_epochs(
        "import datetime, enum, pathlib\nMode = enum.Enum('Mode', 'A B'); seen = set(); last = None",
        step="seen.add((epoch, np.float32(loss))); "
        "last = (Mode.B, pathlib.Path(str(epoch)), x.dtype, x.shape, datetime.timedelta(guard.steps))",
        result="sorted(seen), last[0].name, last[1:]",
    ),
    "dataset that the script changes": in_epochs(
        """
        class Data(torch.utils.data.Dataset):
            def __init__(self): self.scale, self.cache = 1.0, {}
            def __len__(self): return 12
            def __getitem__(self, index): return self.cache.setdefault(index, X[index]) * self.scale
        loader = torch.utils.data.DataLoader(Data(), 4)
        """,
        end="loader.dataset.scale *= 0.5",
    ),
    "metrics": in_epochs(
        """
        from torchmetrics import CatMetric, MetricCollection, Precision, Recall
        scores, losses = MetricCollection([Precision("binary"), Recall("binary")]), CatMetric()
        """,
        step="scores.update(x[:, 0] > 0, x[:, 1] > 0); losses.update(loss)",
        result="scores.compute(), losses.compute()",
    ),
}


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.soak_cases(keep_one_in=3)
def test_what_the_loops_change_comes_back(kind, tmp_path, caplog):
    assert_exact(tmp_path, STATES[kind], stops=[1, 3, 5, 6, 9])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


FROM_THE_FIRST_WEIGHTS = """
    reference = copy.deepcopy(model).eval().requires_grad_(False)
    first = {name: weight.clone() for name, weight in model.state_dict().items()}
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    keeper.fill()
    first_loss, norms = evaluate(), {"bias": model[2].bias.norm().item()}
    keeper.loss, targets = evaluate(), []
    for x in X.split(4):
        targets.append(reference(x).mean().item())
    label = float(os.environ.get("LABEL", 0)) * model.width
    for epoch in guard.epochs(2):
        for x in guard.batches(loader):
            learn(x, guard, (reference(x).mean() + first["0.bias"][0] + flat[0]).item() + first_loss)
            guard.step()
    result = keeper.copy, keeper.loss, norms, targets, label
"""
KEEPER = """
    class Keeper:
        def fill(self): self.copy = copy.deepcopy(model)
    def evaluate(): return model(X).square().mean().item()
    keeper, model.width = Keeper(), 2
"""


def test_what_is_worked_out_from_the_weights_below_resume_comes_back(tmp_path):
    text = guarded(FROM_THE_FIRST_WEIGHTS, KEEPER)
    assert_exact(tmp_path, text, stops=[1, 3, 5])
    job = Job(tmp_path, text)
    job.run(2)
    assert job.run(LABEL=1)["result"][-1] == 2.0


IN_FUNCTIONS = (
    METER
    + """
class Keeper:
    def __init__(self):
        self.files = []

    def offer(self, score, name):
        torch.save(model.state_dict(), name)
        self.files = sorted([*self.files, (score, name)])
        if len(self.files) > 1:
            os.remove(self.files.pop()[1])


class Trainer:
    def __init__(self):
        self.global_step, self.keeper = 0, Keeper()
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def train_one_epoch(self, guard):
        meter = Meter()
        for x in guard.batches(loader):
            meter.add(learn(x, guard, 1 / (1 + self.global_step)))
            self.global_step += 1
            self.scheduler.step()
            guard.step()
        return meter.total / meter.count


def main():
    trainer, means = Trainer(), []
    with preempt.Guard() as guard:
        guard.resume(model=model, optimizer=optimizer)
        for epoch in guard.epochs(3):
            mean = trainer.train_one_epoch(guard)
            means.append(mean)
            SAVE
            if os.environ.get("FAIL_IN") == str(epoch):
                raise TimeoutError
            trainer.keeper.offer(epoch, f"{epoch}.pt")
    return means, trainer.global_step


result = main()
"""
)


def test_locals_and_attributes_of_a_trainer_come_back(tmp_path):
    assert assert_exact(tmp_path, IN_FUNCTIONS.replace("SAVE", ""))[1] == 9


def test_the_lines_between_a_loop_and_its_save_count_once(tmp_path):
    text = IN_FUNCTIONS.replace("SAVE", "trainer.scheduler.step(); guard.save()")
    job = Job(tmp_path, text)
    with pytest.raises(TimeoutError):
        job.run(FAIL_IN=1)
    assert job.run() == Job(tmp_path, text).run()


def test_globals_of_the_users_other_modules_come_back(sandbox):
    (sandbox.folder / "counting.py").write_text("calls = 0\ndef count():\n    global calls\n    calls += 1\n")
    job = Job(
        sandbox.folder,
        in_epochs("import sys; sys.path.append('.'); import counting", step="counting.count()"),
    )
    job.script.write_text(job.script.read_text() + "print('calls', counting.calls)")
    assert sandbox.python(job.script, env={"STOP_AT": 4, "PREEMPT_DIR": "run"}).wait() == 75
    resumed = sandbox.python(job.script, env={"STOP_AT": 0, "PREEMPT_DIR": "run"})
    assert resumed.wait() == 0 and "calls 9" in resumed.output, resumed.output


def test_what_never_changes_is_the_resumed_scripts_own(tmp_path):
    text = guarded(
        """
        limit = int(os.environ["LIMIT"])
        while settings["done"] < limit:
            learn(X, guard)
            settings["done"] += 1
            guard.step()
        """,
        "settings = {'done': 0, 'label': os.environ['LIMIT']}",
        "result = settings",
    )
    job = Job(tmp_path, text)
    assert job.run(2, LIMIT=4) is None
    assert job.run(LIMIT=6)["result"] == [("done", 6), ("label", "6")]


def test_what_is_made_between_resume_and_a_loop_of_the_scripts_own_counts_as_its_start(tmp_path):
    text = guarded(
        """
        settings, teacher = {"steps": int(os.environ["LIMIT"])}, torch.nn.Linear(1000, 1000)
        adam = torch.optim.Adam(model.parameters())
        for t in range(settings["steps"]):
            learn(X, guard)
            adam.step()
            guard.step()
        """
    )
    job = Job(tmp_path, text)
    job.run(1, LIMIT=3)
    assert checkpoint_bytes(job) < 300_000
    assert job.run(LIMIT=5) == Job(tmp_path, text).run(LIMIT=5)


def test_a_clock_is_not_restored_and_a_duration_is(tmp_path, monkeypatch):
    text = in_epochs(
        "last = time.monotonic(); due = time.monotonic() + 5; spent = 0.0",
        top="waits = [last - time.monotonic(), due - time.monotonic()]",
        step="last = time.monotonic(); due = last + 5; spent += 1e9 + time.monotonic() - last",
        end="if epoch == 1: seen = last - time.monotonic(), due - time.monotonic(), spent",
        result="seen",
    )
    job, real = Job(tmp_path, text), time.monotonic
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: real() + 1e6)  # A node that has been up for longer.
        assert job.run(6) is None
    last, due, spent = job.run()["result"]
    assert last <= 0 and due <= 5 and spent == pytest.approx(6e9)


def checkpoint_bytes(job):
    return sum(path.stat().st_size for path in job.folder.glob("run/step-*/preempt/*"))


def test_datasets_batches_and_activations_are_not_copied(tmp_path):
    text = guarded(
        """
        for epoch in guard.epochs(2):
            random.shuffle(samples)
            for start in guard.batches(range(3)):
                batch = images[start : start + 2] + 1
                activations = batch * model[0].weight.sum()
                kept = images[start]
                learn(X + samples[start][1][0], guard)
                guard.step()
        """,
        """
        images, table = torch.randn(8, 500_000), np.ones((4000, 1000))
        samples = [(f"file-{n}" * 100, [n / 5000]) for n in range(5000)]
        """,
        "result = kept.sum(), samples[:9]",
    )
    assert_exact(tmp_path, text, stops=[2, 5])
    job = Job(tmp_path, text)
    job.run(5)
    assert checkpoint_bytes(job) < 300_000


def test_one_line_and_the_status_list_what_was_found(tmp_path, caplog):
    job = Job(tmp_path, in_epochs(METER + "meter, seen = Meter(), 0", step="meter.add(loss); seen += 1"))
    job.run(2)
    (line,) = (text for text in caplog.messages if "also hold" in text)
    assert "meter (Meter)" in line and "seen" in line
    assert sorted(history.read(job.folder / "run").found) == ["meter (Meter)", "seen"]


def test_it_can_be_turned_off_for_all_or_for_one(tmp_path):
    text = in_epochs("seen, log = 0, []", step="seen += 1; log.append(1)", result="seen, len(log)")
    job = Job(tmp_path, text)
    job.run(4, PREEMPT_TRACK="named")
    assert job.run(PREEMPT_TRACK="named")["result"] == [5, 5]
    for ignored, expected in ("seen", [5, 9]), ("log", [9, 5]):
        job = Job(tmp_path, text.replace("resume(", f"resume({ignored}=preempt.ignore({ignored}), "))
        job.run(4)
        assert job.run()["result"] == expected
        job = Job(tmp_path, text.replace("Guard()", f"Guard(ignore=[{ignored!r}])"))
        job.run(4)
        assert job.run()["result"] == expected


def test_an_edited_script_goes_on(tmp_path, caplog):
    job = Job(tmp_path, in_epochs("seen, notes = 0, []", step="seen += 1; notes.append(1)"))
    job.run(4)
    job.edit(in_epochs("\n\nextra = [5]\nseen = 0", step="seen += 1; size = extra[0]", result="seen"))
    assert job.run()["result"] == 9
    assert "the checkpoint holds notes, which the script no longer has" in caplog.text


@pytest.mark.parametrize(("old", "new"), [("global_step", "updates"), ("means", "losses"), ("main", "train")])
def test_a_renamed_variable_is_refused(old, new, tmp_path):
    text = IN_FUNCTIONS.replace("SAVE", "")
    job = Job(tmp_path, text)
    job.run(4)
    job.edit(text.replace(old, new))
    with pytest.raises(PreemptError, match=f"holds {old}, which the script no longer has.* the new {new}"):
        job.run()
    assert job.steps() == 4 and job.run(PREEMPT_ON_CHANGE="continue")


def test_a_loader_that_an_earlier_epoch_has_replaced_is_not_lost(tmp_path):
    text = in_epochs(top="if epoch == 1: loader = torch.utils.data.DataLoader(X * 2, 4, shuffle=True)")
    job = Job(tmp_path, text)
    job.run(7)
    with pytest.raises(PreemptError, match="the loops had replaced loader"):
        job.run()
    job.edit(text.replace("== 1", ">= 1"))
    assert job.run() == Job(tmp_path, text).run()
    assert_exact(tmp_path, text.replace("X * 2", "X.clone()"), stops=[6, 7])


@pytest.mark.parametrize(
    "change",
    [
        "if epoch == 0: optimizer.add_param_group({'params': torch.nn.Linear(1, 1).parameters()})",
        "if epoch == 0: model.append(torch.nn.Linear(1, 1)); guard.save()",
    ],
)
def test_a_changed_structure_is_refused_before_the_work_is_spent(change, tmp_path):
    job = Job(tmp_path, in_epochs(step="print(guard.steps, file=open('seen', 'a'))", end=change))
    with pytest.raises(PreemptError, match="has changed the structure of"):
        job.run()
    assert (job.folder / "out/seen").read_text() == "0\n1\n2\n"


def test_the_structure_may_change_below_the_loops(tmp_path):
    text = guarded(
        EPOCHS.format(top="pass", step="pass", end="pass")
        + "model.append(torch.nn.Linear(1, 1))\nguard.save()"
    )
    assert len(Job(tmp_path, text).run()["weights"]) == 6


SIMULATOR = """
import array
class Simulator:
    def __init__(self): self.cells = array.array("d", [0.0])
    def step(self): self.cells[0] += 1; return self.cells[0]
env = Simulator()
"""


def test_what_changes_and_cannot_be_stored_is_refused_at_the_first_step(tmp_path):
    job = Job(tmp_path, in_epochs(SIMULATOR, step="env.step(); print(guard.steps, file=open('seen', 'a'))"))
    with pytest.raises(PreemptError, match=r"env.cells is an? array.*cells=preempt.pickled\(env.cells\)"):
        job.run()
    assert (job.folder / "out/seen").read_text() == "0\n"


@pytest.mark.parametrize("track", ["all", "named"])
def test_pickle_is_for_the_objects_that_opt_in(tmp_path, track, monkeypatch):
    monkeypatch.setenv("PREEMPT_TRACK", track)
    text = in_epochs(SIMULATOR, step="env.step()", result="env.step()")
    opted = text.replace("resume(", "resume(env=preempt.pickled(env), ")
    assert assert_exact(tmp_path, opted, stops=[2, 3, 7]) == 10


def test_a_pickled_variable_may_get_a_new_object(tmp_path):
    text = in_epochs(
        "import array; log = array.array('i')", step="log = log + array.array('i', [1])", result="len(log)"
    )
    opted = text.replace("resume(", "resume(log=preempt.pickled(log), ")
    assert assert_exact(tmp_path, opted, stops=[2, 7]) == 9
    job = Job(tmp_path, opted)
    job.run(2)
    job.edit(text)
    with pytest.raises(CheckpointError, match="as a pickle"):
        job.run()


def test_a_stop_saves_in_spite_of_such_an_object_and_its_resume_is_refused(tmp_path):
    text = in_epochs(SIMULATOR, end="env.step()")
    job = Job(tmp_path, text)
    assert job.run(5) is None
    with pytest.raises(PreemptError, match=r"cannot be resumed: env\.cells"):
        job.run()
    job.edit(text.replace("resume(", "resume(cells=preempt.ignore(env.cells), "))
    assert job.run() == Job(tmp_path, text).run()


def test_flags_of_the_scripts_own_signal_handlers_do_not_come_back(tmp_path):
    above = """
        import signal
        class Killer:
            def __init__(self):
                self.is_asked, self.before = False, signal.signal(signal.SIGWINCH, self.handle)
            def handle(self, *_):
                global count
                self.is_asked, count = True, count + 1
        killer, count = Killer(), 0
        """
    loops = """
        for step in range(4):
            if step == 1:
                signal.raise_signal(signal.SIGWINCH)
            stop_if_due(guard)
            guard.step()
        """
    text = guarded(loops, above, "result = killer.is_asked, count")
    before = signal.getsignal(signal.SIGWINCH)
    try:
        assert Job(tmp_path, text).run()["result"] == [True, 1]
        job = Job(tmp_path, text)
        assert job.run(2) is None and job.run()["result"] == [False, 0]
    finally:
        signal.signal(signal.SIGWINCH, before)


def test_handles_and_lazy_proxies_are_left_alone(tmp_path):
    above = """
        import logging, threading, tqdm
        class Lazy:
            __class__ = property(lambda self: 1 / 0)
            def __getattr__(self, name): raise SystemError(name)
        class Log:
            file, is_open, lines = None, False, 0
            def write(self):
                if not self.is_open: self.file, self.is_open = open(os.devnull, "w"), True
                self.lines += self.file.write("x")
        lazy, log, lock, bar = Lazy(), Log(), threading.Lock(), tqdm.tqdm(disable=True)
        """
    text = in_epochs(above, step="log.write(); bar.update()", result="log.lines")
    assert assert_exact(tmp_path, text, stops=[2, 6]) == 9


GIVEN = {
    "an ordinary object": ("meter=meter", METER + "meter = Meter()", "meter.add(1)", "meter.count"),
    "a list": ("seen=seen", "seen = []", "seen.append(1)", "len(seen)"),
    "an array": ("seen=seen", "seen = np.zeros(1)", "seen += 1", "int(seen[0])"),
    "a metric": (
        "total=total",
        "import torchmetrics; total = torchmetrics.SumMetric()",
        "total.update(1)",
        "int(total.sum_value)",
    ),
    "nested dicts": (
        "parts=parts",
        "net = torch.nn.Linear(4, 1)\n"
        "parts = {'nets': {'a': net}, 'optimizers': [torch.optim.Adam(net.parameters())], 'steps': 0}",
        "net(x).sum().backward(); parts['optimizers'][0].step(); parts['steps'] += 1",
        "parts['steps'] and (parts['steps'] + int(parts['optimizers'][0].state[net.bias]['step'])) // 2",
    ),
}


@pytest.mark.parametrize("track", ["all", "named"])
@pytest.mark.parametrize("kind", GIVEN)
def test_resume_takes_ordinary_objects_and_loads_them_at_once(kind, track, tmp_path):
    argument, above, step, count = GIVEN[kind]
    loops = f"at_resume = [{count}]" + EPOCHS.format(top="pass", step=step, end="pass")
    text = guarded(loops, above, f"result = at_resume[0], {count}").replace("resume(", f"resume({argument}, ")
    job = Job(tmp_path, text)
    job.run(2, PREEMPT_TRACK=track)
    job.run(4, PREEMPT_TRACK=track)
    assert job.run(PREEMPT_TRACK=track)["result"] == [4, 9]


@pytest.mark.parametrize(
    ("value", "message"),
    [(0, "cannot be changed in place"), (collections.Counter, "an instance"), (itertools.count(), "pickled")],
)
def test_resume_names_what_it_cannot_take(value, message, tmp_path):
    with pytest.raises(ConfigError, match=message), preempt.Guard(dir=tmp_path) as guard:
        guard.resume(thing=value)


def test_a_script_that_never_calls_resume_is_refused(tmp_path):
    text = in_epochs().replace("guard.resume(model=model, optimizer=optimizer)", "pass")
    with pytest.raises(PreemptError, match=r"has not called guard\.resume"):
        Job(tmp_path, text).run()


def test_saved_variables_cannot_name_code():
    state = {"plain": torch.frombuffer(bytearray(pickle.dumps(os.getcwd)), dtype=torch.uint8), "tensors": {}}
    with pytest.raises(CheckpointError, match="getcwd"):
        snapshot.from_state(state)


@pytest.mark.parametrize("count", [2, 300])
def test_a_tree_of_namespaces_that_the_loop_grows_comes_back(tmp_path, count):
    loop = f"""
    for x in guard.batches(loader):
        parent = nodes[0] if nodes else None
        nodes += [SimpleNamespace(parent=parent, children=[], loss=guard.steps) for _ in range({count})]
        nodes[0].children.append(nodes[-1])
        learn(x, guard)
        guard.step()
    """
    above = "from types import SimpleNamespace\nnodes = []"
    below = "result = [(each.loss, each.parent is nodes[0], len(each.children)) for each in nodes]"
    assert len(assert_exact(tmp_path, guarded(loop, above, below))) == 3 * count
