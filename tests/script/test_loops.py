"""The loops that people write give the same results after a stop at any step, or are refused at once."""

import sys

import pytest

from preempt._script.script import Script
from preempt.errors import PreemptError
from tests.script.stopping import Job, assert_exact, guarded

EXACT = {
    "a rate that falls at the top of an epoch": """
        for epoch in guard.epochs(3):
            if epoch == 1:
                optimizer.param_groups[0]["lr"] *= 0.1
            for x in guard.batches(loader):
                learn(x, guard)
                guard.step()
        """,
    "weights that change at the top of an epoch": """
        for epoch in guard.epochs(2):
            model[0].weight.data.mul_(0.5)
            for x in guard.batches(loader):
                learn(x, guard)
                guard.step()
        """,
    "a sum that is zeroed at the top": """
        result = []
        for epoch in guard.epochs(2):
            total = 0.0
            for x in guard.batches(loader):
                total += learn(x, guard)
                guard.step()
            result.append(total)
        """,
    "an order that is shuffled at the top": """
        rng, order, size = np.random.default_rng(0), np.arange(12), 8
        for epoch in guard.epochs(3):
            rng.shuffle(order)
            size -= 2
            for x in guard.batches([X[order[i : i + size]] for i in range(0, 12, size)]):
                learn(x + rng.random(), guard)
                guard.step()
        """,
    "a scheduler that is made after resume": """
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
        for t in range(6):
            learn(X, guard)
            scheduler.step()
            guard.step()
        """,
    "a cycle that is made after resume": """
        adam = torch.optim.Adam(model.parameters())
        schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 7) for each in (optimizer, adam)]
        for x in guard.batches(loader, until_step=6):
            learn(x, guard)
            adam.step()
            [each.step() for each in schedulers]
            guard.step()
        """,
    "lines below the step": """
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        for epoch in guard.epochs(2):
            for x in guard.batches(loader):
                learn(x, guard)
                guard.step()
                scheduler.step()
                torch.save(model.state_dict(), f"{guard.steps}.pt")
        """,
    "lines below the step, on one line": """
        result = 0
        for x in guard.batches(loader, until_step=5): learn(x, guard); guard.step(); result += 1
        """,
    "lines below a function that steps": """
        def train_step(x):
            loss = learn(x, guard)
            guard.step()
            return loss
        result = []
        for x in guard.batches(loader, until_step=5):
            result.append(train_step(x))
        """,
    "a break below the step": """
        for epoch in guard.epochs(3):
            for index, x in guard.batches(loader).enumerate():
                learn(x, guard)
                guard.step()
                if index == 1:
                    break
        """,
    "a break after every step": """
        for epoch in range(3):
            for x in guard.batches(loader):
                learn(x, guard, epoch)
                guard.step()
                break
            optimizer.param_groups[0]["lr"] /= 2
        """,
    "several steps for each batch": """
        for x in guard.batches(loader):
            for part in x.split(2):
                learn(part, guard)
                guard.step()
        """,
    "enumerate": """
        for epoch in guard.epochs(2):
            for i, x in enumerate(guard.batches(loader), 1):
                learn(x, guard, 1 / i)
                guard.step()
        """,
    "enumerate in a progress bar that is made before": """
        from tqdm import tqdm
        for epoch in guard.epochs(2):
            bar = tqdm(enumerate(guard.batches(loader)), disable=True)
            for i, x in bar:
                learn(x, guard, i)
                bar.set_description("training")
                guard.step()
        """,
    "enumerate over several passes, on several lines": """
        for i, x in enumerate(
            guard.batches(loader, until_step=7),
            start=5,
        ):
            learn(x, guard, 1 / i)
            guard.step()
        """,
    "enumerate whose variable is used again": """
        for i, x in enumerate(guard.batches(loader)):
            learn(x, guard, i)
            for i in range(2):
                pass
            guard.step()
        """,
    "counts in a generator and in an argument": """
        def logged(batches):
            seen = 0
            for i, x in enumerate(batches):
                yield i + seen, x
                seen += 1
        def train(pairs):
            for n, (i, x) in pairs:
                learn(x, guard, n + i)
                guard.step()
        for epoch in guard.epochs(2):
            train(enumerate(logged(guard.batches(loader))))
        """,
    "islice and zip": """
        for epoch in guard.epochs(2):
            for x in itertools.islice(guard.batches(loader), 2):
                learn(x, guard)
                guard.step()
            for i, x in zip(range(1, 3), guard.batches(loader, name="second")):
                learn(x, guard, i)
                guard.step()
        """,
    "range of steps": """
        total = 0
        for t in range(1, 12, 2):
            total += learn(torch.randn(4, 4), guard, 1 / t)
            guard.step()
        result = total, t
        """,
    "range from the guard's count": """
        for t in range(guard.steps, 4):
            learn(X, guard, t)
            guard.step()
        """,
    "range of what is left": """
        left = 4 - guard.steps
        for _ in range(left):
            learn(X, guard)
            guard.step()
        """,
    "trange and count": """
        import tqdm
        for t in tqdm.trange(3, disable=True):
            learn(X, guard, t)
            guard.step()
        for t in itertools.count():
            if t == 3:
                break
            learn(X, guard, t)
            guard.step()
        """,
    "one function for two stages": """
        def stage(length):
            for t in range(length):
                learn(X, guard, t / length)
                guard.step()
        stage(2)
        stage(2)
        optimizer.param_groups[0]["lr"] /= 2
        stage(4)
        """,
    "range of epochs": """
        result = []
        for epoch in range(3):
            optimizer.param_groups[0]["lr"] *= 0.5
            for x in guard.batches(loader):
                learn(x, guard, epoch)
                guard.step()
            result.append((epoch, torch.rand(())))
        """,
    "ranges inside epochs": """
        result = []
        for epoch in guard.epochs(2):
            scale = random.random()
            for t in range(3):
                learn(X * scale, guard, t)
                guard.step()
            result.append(random.random())
        """,
    "ranges inside a range": """
        for update in range(2):
            rollout = torch.randn(6, 4)
            for start in range(0, 6, 2):
                learn(rollout[start : start + 2], guard)
                guard.step()
        """,
    "any loop inside a range": """
        for update in range(3):
            for part in torch.randn(4, 4).split(2):
                learn(part, guard)
                guard.step()
        """,
    "a list of tasks": """
        for scale in [1.0, 0.1]:
            for x in guard.batches(loader):
                learn(x * scale, guard)
                guard.step()
        """,
    "while with its own count and a batch fetched ahead": """
        step, x = 0, torch.randn(4, 4)
        while step < 5:
            learn(x, guard, step)
            x = torch.randn(4, 4)
            guard.step()
            step += 1
        """,
    "while True": """
        step = 0
        while True:
            learn(X, guard)
            guard.step()
            step += 1
            if step == 5:
                break
        """,
    "while around the batches, whose test is false by the stop": """
        epoch, result = 0, []
        while epoch < 2 and guard.steps < 5:
            epoch += 1
            for x in guard.batches(loader):
                learn(x, guard, epoch)
                guard.step()
            result.append(epoch)
        """,
    "a held iterator with a batch fetched ahead": """
        batches = iter(guard.batches(loader, until_step=99))
        x = next(batches)
        for t in range(7):
            learn(x, guard)
            x = next(batches)
            guard.step()
        """,
    "an endless generator around the batches": """
        def forever():
            while True:
                yield from guard.batches(loader)
        batches = forever()
        for t in range(7):
            learn(next(batches), guard)
            guard.step()
        """,
    "a generator with no state": """
        def noise():
            while True:
                yield torch.randn(4, 4)
        batches = noise()
        for t in range(3):
            learn(next(batches), guard)
            guard.step()
        """,
    "one step an epoch, and lines below it": """
        result = []
        for epoch in guard.epochs(4):
            learn(X, guard)
            guard.step()
            result.append(random.random())
        """,
    "two stages of epochs": """
        best = None
        for epoch in guard.epochs(2):
            for x in guard.batches(loader):
                learn(x, guard)
                guard.step()
            best = best or copy.deepcopy(model.state_dict())
        model.load_state_dict(best)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)
        for epoch in guard.epochs(2):
            for x in guard.batches(loader):
                learn(x, guard)
                scheduler.step()
                guard.step()
        """,
    "phases inside a range": """
        result = []
        for epoch in range(3):
            for phase in ["train", "val"]:
                if phase == "train":
                    for x in guard.batches(loader):
                        learn(x, guard)
                        guard.step()
                else:
                    result.append(model(X).sum().item())
        """,
    "tasks inside a range": """
        for epoch in range(2):
            for weight in [1.0, 0.5]:
                for x in guard.batches(loader):
                    learn(x, guard, weight)
                    guard.step()
        """,
    "tasks inside a while": """
        epoch = 0
        while epoch < 2:
            for weight in [1.0, 0.5]:
                for x in guard.batches(loader):
                    learn(x, guard, weight)
                    guard.step()
            epoch += 1
        """,
    "a range inside tasks": """
        result = []
        for weight in [1.0, 0.5]:
            for epoch in range(2):
                for x in guard.batches(loader):
                    learn(x, guard, weight / (1 + epoch))
                    guard.step()
            result.append(model(X).sum().item())
        """,
    "a while inside tasks": """
        for weight in [1.0, 0.5]:
            epoch = 0
            while epoch < 2:
                for x in guard.batches(loader):
                    learn(x, guard, weight / (1 + epoch))
                    guard.step()
                epoch += 1
        """,
    "two passes in each round of a range": """
        for epoch in range(2):
            for x in guard.batches(loader):
                learn(x, guard)
                guard.step()
            for x in guard.batches(loader):
                learn(x, guard, 0.1)
                guard.step()
        """,
    "a pass for warming up, and then a range": """
        for x in guard.batches(loader):
            learn(x, guard, 0.1)
            guard.step()
        for epoch in range(2):
            for x in guard.batches(loader):
                learn(x, guard)
                guard.step()
        for weight in [0.5, 0.2]:
            for x in guard.batches(loader):
                learn(x, guard, weight)
                guard.step()
        """,
    "folds with random splits, and the files of each": """
        for fold in [0, 1, 2]:
            part = torch.utils.data.DataLoader(X[torch.randperm(12)[:8]], 4)
            log = open(f"fold{fold}.txt", "w")
            for epoch in guard.epochs(2):
                with open("epochs.txt", "a") as file:
                    print(fold, epoch, file=file)
                for x in guard.batches(part):
                    print(learn(x, guard), file=log, flush=True)
                    guard.step()
            log.close()
            torch.save(model.state_dict(), f"fold{fold}.pt")
            torch.save(model.state_dict(), "new.pt")
            os.replace("new.pt", f"copy{fold}.pt")
            np.savetxt(f"bias{fold}.txt", model[0].bias.detach())
            with open("folds.txt", "a") as file:
                print(fold, model(X).sum().item(), file=file)
        """,
    "a step for each part of an accumulation": """
        for epoch in guard.epochs(2):
            for index, x in enumerate(guard.batches(loader)):
                model(x).square().mean().backward()
                if index == 2:
                    optimizer.step()
                    optimizer.zero_grad()
                stop_if_due(guard)
                guard.step()
        """,
    "objects that only a running call holds": """
        class Trial:
            def __init__(self, lr):
                self.optimizer = torch.optim.Adam(model.parameters(), lr)

            def fit(self, shift):
                for epoch in guard.epochs(2):
                    one_epoch(self.optimizer, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)], shift)

        def one_epoch(adam, schedulers, shift):
            for x in guard.batches(loader):
                shift += 0.1
                learn(x + shift, guard)
                adam.step()
                [each.step() for each in schedulers]
                guard.step()

        for lr in [0.1, 0.01]:
            Trial(lr).fit(torch.zeros(1))
        """,
    "a loader with a generator that each epoch makes": """
        for epoch in guard.epochs(3):
            own = torch.utils.data.DataLoader(X, 6, shuffle=True, generator=torch.Generator().manual_seed(1))
            for x in guard.batches(own):
                learn(x, guard)
                guard.step()
            stop_if_due(guard)
        """,
    "a table that each epoch makes anew": """
        import array

        for epoch in guard.epochs(2):
            for x in guard.batches(loader):
                loss = learn(x, guard)
                guard.step()
            table = array.array("d", [loss])
        result = table[0]
        """,
}


@pytest.mark.parametrize("shape", EXACT)
@pytest.mark.soak_cases(keep_one_in=3)
def test_a_loop_is_exact_from_every_step(shape, tmp_path):
    trace = sys.gettrace()
    assert_exact(tmp_path, guarded(EXACT[shape], below="assert 'range' not in globals()"))
    assert sys.gettrace() is trace


@pytest.mark.parametrize("shape", [shape for shape in EXACT if "stages" not in shape])
@pytest.mark.soak_cases(keep_one_in=3)
def test_it_is_exact_in_a_function_too(shape, tmp_path):
    lines = guarded(EXACT[shape], "result = None", "return result").splitlines()
    text = "\n".join(["def main():", *(f"    {line}" for line in lines), "result = main()"])
    assert_exact(tmp_path, text, stops=[1, 2, 3])


def test_a_tracked_sum_that_is_zeroed_at_the_top_comes_back(tmp_path):
    loops = """
        for epoch in guard.epochs(2):
            stats["sum"], stats["all"] = 0.0, []
            for x in guard.batches(loader):
                stats["sum"] += learn(x, guard)
                stats["all"].append(stats["sum"])
                guard.step()
        """
    assert_exact(
        tmp_path, guarded(loops, "stats = {}", "result = stats").replace("resume(", "resume(s=stats, ")
    )


def test_a_new_setting_after_resume_overrides_the_checkpoint(tmp_path):
    text = guarded(
        """
        optimizer.param_groups[0]["lr"] = float(os.environ["RATE"])
        for epoch in guard.epochs(2):
            for x in guard.batches(loader):
                learn(x, guard)
                guard.step()
            optimizer.param_groups[0]["lr"] /= 2
        """,
        below="result = optimizer.param_groups[0]['lr']",
    )
    for rate, expected in (0.04, 0.01), (0.08, 0.04):  # The same value is no override.
        job = Job(tmp_path, text)
        job.run(4, RATE=0.04)
        assert job.run(RATE=rate)["result"] == expected


SAVES = {
    "after the batches": "for epoch in guard.epochs(3):\n  for x in guard.batches(loader):",
    "after the batches of a range": "for epoch in range(3):\n  for x in guard.batches(loader):",
    "after a range": "for epoch in guard.epochs(3):\n  for t in range(3):",
    "after a range in a range": "for epoch in range(3):\n  for t in range(3):",
}


@pytest.mark.parametrize("place", SAVES)
def test_a_job_that_fails_below_its_own_save_goes_on_from_there(place, tmp_path):
    loops = f"""{SAVES[place]}
    total += learn(X, guard)
    guard.step()
  result.append(total)
  guard.save()
  if os.environ.get("FAIL_IN") == str(epoch):
    raise TimeoutError
  result.append(random.random())"""
    text = guarded(loops, "total, result = 0, []")
    job = Job(tmp_path, text)
    for epoch in range(3):
        with pytest.raises(TimeoutError):
            job.run(FAIL_IN=epoch)
    assert job.run() == Job(tmp_path, text).run()


LONGER = {
    "epochs": "for epoch in guard.epochs(length):\n  for x in guard.batches(loader):",
    "range": "for epoch in range(length):\n  if True:",
    "range of epochs": "for epoch in range(length):\n  for x in guard.batches(loader):",
    "while": "while len(seen) < length:\n  if True:",
}


def in_a_function(shape):
    body = f"""{LONGER[shape]}
    seen.append(learn(X, guard))
    total += seen[-1]
    guard.step()
total /= len(seen)
with open("mean.txt", "w") as file:
  print(total if {shape == "epochs"} else seen, file=file)
return seen"""
    lines = [
        "def train(guard, length):",
        "  seen, total = [], 0",
        *(f"  {line}" for line in body.splitlines()),
    ]
    return guarded("result = train(guard, int(os.environ['LENGTH']))", "\n".join(lines))


@pytest.mark.parametrize("shape", LONGER)
def test_a_longer_job_goes_on_from_a_finished_one(shape, tmp_path):
    job = Job(tmp_path, in_a_function(shape))
    job.run(LENGTH=2)
    assert job.run(LENGTH=4) == Job(tmp_path, in_a_function(shape)).run(LENGTH=4)


@pytest.mark.parametrize("shape", LONGER)
def test_a_finished_job_that_slurm_starts_again_gives_the_same_results(shape, sandbox):
    job = Job(sandbox.folder, in_a_function(shape) + "print('result', result, open('mean.txt').read())")
    env = {"STOP_AT": 0, "LENGTH": 2, "PREEMPT_DIR": "run", "SLURM_JOB_ID": 7}
    runs = []
    for restarts in range(2):
        runs.append(sandbox.python(job.script, env={**env, "SLURM_RESTART_COUNT": restarts}))
        assert runs[-1].wait() == 0, runs[-1].output
    assert "nothing is left to do" in runs[1].output
    assert runs[0].output.rpartition("result")[2] == runs[1].output.rpartition("result")[2]


def test_a_longer_job_goes_on_in_a_loop_that_a_flag_has_ended(tmp_path):
    loops = """
        done, step = False, 0
        while not done:
            for x in guard.batches(loader):
                learn(x, guard)
                step += 1
                guard.step()
                if step >= int(os.environ["LENGTH"]):
                    done = True
                    break
        result = step
        """
    job = Job(tmp_path, guarded(loops))
    assert job.run(LENGTH=4)["result"] == 4
    assert job.run(LENGTH=8) == Job(tmp_path, guarded(loops)).run(LENGTH=8)


def test_lines_that_delete_or_rename_a_file_do_not_act_again(tmp_path):
    loops = """
        for fold in [0, 1, 2]:
            if fold:
                shutil.rmtree("scratch")
            os.makedirs("scratch/inner", exist_ok=not fold)
            for epoch in guard.epochs(1):
                for x in guard.batches(loader):
                    for name in ("latest.txt", "notes.txt", "scratch/inner/losses.txt"):
                        with open(name, "a") as file:
                            print(learn(x, guard), file=file)
                    guard.step()
            os.rename("latest.txt", f"fold{fold}.txt")
            pathlib.Path(f"bias{fold}.txt").write_text(str(model[2].bias.item()))
            if fold < 2:
                pathlib.Path("notes.txt").unlink()
            if fold == 0:
                os.remove("first.txt")
        shutil.move("scratch/inner/losses.txt", "losses.txt")
        shutil.rmtree("scratch")
        """
    above = """
        import pathlib, shutil
        if not os.path.exists("notes.txt") and not os.path.exists("fold0.txt"):
            pathlib.Path("first.txt").touch()
        """
    assert_exact(tmp_path, guarded(loops, above), stops=[2, 5, 8])


@pytest.mark.soak
def test_the_loops_of_a_script_on_the_command_line_go_on(sandbox):
    text = (
        "import preempt\nseen = []\nwith preempt.Guard(dir='run') as guard:\n  guard.resume()\n"
        "  for step in range(4):\n    if step == 1: guard.request_stop()\n    guard.step()\n"
        "    seen.append(step)\nprint('seen', seen)"
    )
    assert sandbox.start("python", "-c", text, "--flag").wait() == 75
    resumed = sandbox.start("python", "-c", text, "--flag")
    assert resumed.wait() == 0 and "seen [0, 1, 2, 3]" in resumed.output, resumed.output


@pytest.mark.parametrize(
    ("head", "is_refused"),
    [
        ("for t in range(3):", True),
        ("for t, x in enumerate(guard.batches(loader)):", True),
        ("for t in range(guard.steps, 3):", False),
        ("for t, x in guard.batches(loader).enumerate():", False),
        ("for epoch in range(2):\n for x in guard.batches(loader):", False),
    ],
)
def test_without_a_source_a_count_that_would_begin_again_is_refused(head, is_refused, tmp_path):
    text = guarded(f"{head}\n  learn(X, guard)\n  guard.step()")
    if is_refused:
        with pytest.raises(PreemptError, match="cannot read the source"):
            Job(tmp_path, f"exec({text!r})").run()
    else:
        assert_exact(tmp_path, f"exec({text!r})", stops=[1, 2])


REFUSED = {
    "for epoch in guard.epochs(2):\n  for x in loader:": "for x in guard.batches(loader):",
    "if True:\n  for x in X.split(4):": "for x in guard.batches(X.split(4)):",
    "if True:\n  for x, y in zip(guard.batches(loader), loader):": "name='loader'",
    "if True:\n  for x in itertools.cycle(guard.batches(loader)):": "until_step=n",
    "if True:\n  for x in itertools.cycle(loader):": "until_step=n",
    "if True:\n  for x in itertools.islice(guard.batches(loader, until_step=99), 5):": "until_step=n",
    "it = iter(loader)\nfor t in range(3):\n  if next(it) is not None:": "it = iter(guard.batches(",
    "for _ in range(3):\n  for _ in [0]:": "a variable of its own",
}


@pytest.mark.parametrize("head", REFUSED)
def test_a_loop_that_would_begin_again_is_refused_by_its_first_step(head, tmp_path):
    job = Job(
        tmp_path,
        guarded(f"{head}\n    print(guard.steps, file=log)\n    guard.step()", "log = open('steps', 'w', 1)"),
    )
    with pytest.raises(PreemptError) as error:
        job.run()
    assert REFUSED[head] in str(error.value)
    assert (job.folder / "out/steps").read_text() in ("", "0\n")


def test_batches_that_a_range_draws_anew_in_each_round_are_refused(tmp_path):
    loops = """
        for epoch in range(3):
            for x in guard.batches(X[torch.randperm(12)].split(4)):
                guard.step()
        """
    with pytest.raises(PreemptError, match=r"for epoch in guard.epochs\(3\)"):
        Job(tmp_path, guarded(loops)).run()


def test_loaders_that_a_range_picks_at_random_are_refused(tmp_path):
    loops = """
        for turn in range(3):
            for client in random.sample(range(3), 2):
                for x in guard.batches(loader, name=str(client)):
                    guard.step()
        """
    with pytest.raises(PreemptError, match=r"for turn in guard.epochs\(3\)"):
        Job(tmp_path, guarded(loops)).run()


def test_a_script_whose_loop_was_edited_goes_on_in_it(tmp_path):
    job = Job(tmp_path, guarded("for t in range(5):\n  learn(X, guard, t)\n  guard.step()"))
    job.run(3)
    edited = guarded(
        "for p in model.parameters(): pass\nfor t in range(2 + 4):\n  learn(X, guard, t)\n  guard.step()"
    )
    job.edit(edited)
    assert job.run() == Job(tmp_path, edited).run()


def test_a_script_that_does_not_come_back_to_its_loop_is_not_marked_finished(tmp_path):
    job = Job(tmp_path, guarded("for t in range(5):\n  learn(X, guard, t)\n  guard.step()"))
    job.run(3)
    job.edit(guarded("def train():\n  for t in range(5):\n    guard.step()\ntrain()"))
    with pytest.raises(PreemptError, match=r"`for t in range\(5\):`"):
        job.run()
    assert not (job.folder / "run/finished.json").exists()


def test_a_few_steps_over_constants_are_refused_only_where_work_is_at_stake(tmp_path):
    few = "for name in ('a', 'b'):\n  learn(X, guard)\n  guard.step()\n  guard.save()"
    assert Job(tmp_path, guarded(few)).run() is not None
    stopped = Job(tmp_path, guarded(few))
    assert stopped.run(stop_at=1) is None
    with pytest.raises(PreemptError, match="would begin again"):
        stopped.run()
    with pytest.raises(PreemptError, match="would begin again"):
        Job(tmp_path, guarded(f"{few}\nfor x in guard.batches(loader):\n  guard.step()")).run()


def test_the_end_of_a_loop_that_is_left_is_noted_where_no_failure_interrupts(tmp_path, monkeypatch):
    """An error that is raised into a closing generator is only printed, so the guard raises none there."""
    handled = {}
    monkeypatch.setattr(Script, "mark", lambda _, name, *more: handled.update({name: sys.exc_info()[0]}))
    Job(
        tmp_path, guarded("for epoch in guard.epochs(2):\n    learn(X, guard)\n    guard.step()\n    break")
    ).run()
    assert handled["the end of epochs loop 0"] is GeneratorExit
