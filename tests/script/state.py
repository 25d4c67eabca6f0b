"""The kinds of state that a generated script can have. `plan.py` chooses among these functions by name.

Each takes the plan and a random generator for its variants, and returns its lines. If a resumed run loses
the state, that must show: in the weights, in a file, or in one of the part's `results`.
"""

from tests.script.part import Part

# The learning rate.


def _scheduler(call, **lines):
    return Part(
        setup=f"$scheduler = torch.optim.lr_scheduler.{call}",
        results=("$scheduler.state_dict()",),
        listable=("scheduler",),
        **lines,
    )


def scheduler_per_step(_plan, chance):
    calls = (
        "CosineAnnealingLR($optimizer, T_max=40)",
        "LambdaLR($optimizer, lambda step: min(1.0, (step + 1) / 8))",
        "OneCycleLR($optimizer, max_lr=LR, total_steps=40)",
    )
    return _scheduler(chance.choice(calls), after_update="$scheduler.step()")


def scheduler_per_epoch(_plan, chance):
    calls = ("StepLR($optimizer, step_size=2, gamma=0.5)", "ExponentialLR($optimizer, gamma=0.7)")
    return _scheduler(chance.choice(calls), after_validation="$scheduler.step()")


def plateau(_plan, _chance):
    call = "ReduceLROnPlateau($optimizer, factor=0.5, patience=1, threshold=0.5)"
    return _scheduler(call, after_validation="$scheduler.step(val_loss)")


def lr_by_position(plan, _chance):
    return Part(
        before_update=f"""
            for group in $optimizer.param_groups:
                group["lr"] = LR * 0.95 ** ({plan.position})
        """
    )


def lr_drop(_plan, chance):
    if chance.random() < 0.5:
        return Part(
            epoch_top="""
                if epoch in (1, 2):
                    for group in $optimizer.param_groups:
                        group["lr"] *= 0.1
            """
        )
    return Part(
        setup="$lr = LR",
        epoch_top="""
            if epoch in (1, 2):
                $lr *= 0.1
            for group in $optimizer.param_groups:
                group["lr"] = $lr
        """,
        results=("$lr",),
    )


# Averages of the weights.


def averaged_model(_plan, chance):
    average = chance.choice(("", ", multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)"))
    return Part(
        setup=f"$ema = torch.optim.swa_utils.AveragedModel($model{average})",
        after_update="$ema.update_parameters($model)",
        results=("$ema.state_dict()",),
        listable=("ema",),
    )


def ema_copy(_plan, _chance):
    """It writes through `.data`, which a tensor's version counter does not see."""
    return Part(
        setup="$ema = copy.deepcopy($model).requires_grad_(False)",
        after_update="""
            for average, weight in zip($ema.parameters(), $model.parameters()):
                average.data.lerp_(weight.data, 0.1)
        """,
        results=("$ema.state_dict()",),
        listable=("ema",),
    )


def ema_dict(_plan, chance):
    in_place = "$ema[name].lerp_(weight.detach(), 0.1)"
    replaced = "$ema[name] = 0.9 * $ema[name] + 0.1 * weight.detach()"
    return Part(
        setup="$ema = {name: weight.detach().clone() for name, weight in $model.named_parameters()}",
        after_update=f"""
            for name, weight in $model.named_parameters():
                {chance.choice((in_place, replaced))}
        """,
        results=("$ema",),
        listable=("ema",),
    )


# Metrics and records.


def _metric(constructor, plan, chance):
    resets_at_top = plan.has_epochs and chance.random() < 0.5
    return Part(
        setup=f"""
            $metric = {constructor}
            $scores = []
        """,
        epoch_top="$metric.reset()" if resets_at_top else "",
        after_backward="$metric.update(prediction.detach(), y)",
        after_validation="$scores.append($metric.compute())" + ("" if resets_at_top else "\n$metric.reset()"),
        results=("$scores",),
        listable=("metric",),
    )


def metric(plan, chance):
    return _metric("torchmetrics.MeanSquaredError()", plan, chance)


def metric_collection(plan, chance):
    members = "torchmetrics.MeanAbsoluteError(), torchmetrics.CosineSimilarity()"  # The second keeps lists.
    return _metric(f"torchmetrics.MetricCollection([{members}])", plan, chance)


def global_step(_plan, _chance):
    return Part(setup="$global_step = 0", after_update="$global_step += 1", results=("$global_step",))


def history(_plan, chance):
    if chance.random() < 0.5:
        return Part(
            setup="$history = []",
            after_validation='$history.append({"epoch": epoch, "val_loss": val_loss})',
            after_loops='(OUT / "history.json").write_text(json.dumps($history))',
            results=("$history",),
        )
    return Part(
        setup="$history = collections.defaultdict(list)",
        after_update='$history["train"].append(loss.item())',
        after_validation='$history["validation"].append(val_loss)',
        results=("$history",),
    )


def epoch_sum(_plan, chance):
    if chance.random() < 0.5:
        return Part(
            setup="$mean_losses = []",
            epoch_top="$loss_sum = 0.0",
            after_backward="$loss_sum += loss.item()",
            after_validation="$mean_losses.append($loss_sum / BATCHES)",
            results=("$mean_losses",),
        )
    return Part(
        setup='$totals = {"loss": 0.0, "means": []}',
        epoch_top='$totals["loss"] = 0.0',
        after_backward='$totals["loss"] += loss.item()',
        after_validation='$totals["means"].append($totals["loss"] / BATCHES)',
        results=("$totals",),
        listable=("totals",),
    )


def monitor_module(_plan, _chance):
    """Only the functions of another module touch this state."""
    module = """
        updates = 0
        smoothed_loss = None


        def record(loss):
            global updates, smoothed_loss
            updates += 1
            smoothed_loss = loss if smoothed_loss is None else 0.9 * smoothed_loss + 0.1 * loss
    """
    return Part(
        after_update="monitor.record(loss.item())",
        results=("monitor.updates", "monitor.smoothed_loss"),
        modules={"monitor.py": module},
    )


def last_loss(_plan, _chance):
    """The code after the loops reads a variable that only the loop's body sets."""
    return Part(after_loops='(OUT / "last_loss.txt").write_text(repr(loss.item()))')


def timers(_plan, chance):
    """The clock only feeds prints, so these variables differ between runs without changing a result."""
    clock = chance.choice(("time.time()", "time.monotonic()", "time.perf_counter()"))
    return Part(
        setup=f"""
            $started = {clock}
            $last_update = {clock}
            $busy_s = 0.0
        """,
        after_update=f"""
            $busy_s += {clock} - $last_update
            $last_update = {clock}
        """,
        after_validation=f'print("seconds so far:", {clock} - $started, "in steps:", $busy_s)',
    )


# The best results so far. The noise in `validate` makes some epochs worse than the ones before them.


def best_loss(_plan, _chance):
    return Part(
        setup='$best_loss = float("inf")',
        after_validation="""
            if val_loss < $best_loss:
                $best_loss = val_loss
                torch.save({"epoch": epoch, "model": $model.state_dict()}, OUT / "best.pt")
        """,
        results=("$best_loss",),
    )


def best_state(_plan, _chance):
    return Part(
        setup="""
            $best_score = None
            $best_state = None
        """,
        after_validation="""
            if $best_score is None or val_loss < $best_score:
                $best_score = val_loss
                $best_state = copy.deepcopy($model.state_dict())
        """,
        after_loops="$model.load_state_dict($best_state)",
        results=("$best_score", "$best_state"),
    )


def top_k(_plan, _chance):
    return Part(
        definitions="""
            class BestCheckpoints:
                def __init__(self, keep):
                    self.keep = keep
                    self.kept = []

                def offer(self, model, score, epoch):
                    path = OUT / f"epoch-{epoch}.pt"
                    torch.save(model.state_dict(), path)
                    self.kept.append((score, path))
                    self.kept.sort()
                    if len(self.kept) > self.keep:
                        _, worst = self.kept.pop()
                        worst.unlink()
        """,
        setup="$checkpoints = BestCheckpoints(keep=2)",
        after_validation="$checkpoints.offer($model, val_loss, epoch)",
        results=("$checkpoints.kept",),
        listable=("checkpoints",),
    )


def patience(_plan, chance):
    return Part(
        setup="""
            $loss_to_beat = float("inf")
            $bad_epochs = 0
        """,
        after_validation=f"""
            if val_loss < $loss_to_beat - {chance.choice((0.1, 1.0))}:
                $loss_to_beat = val_loss
                $bad_epochs = 0
            else:
                $bad_epochs += 1
            if $bad_epochs >= 2:
                break
        """,
        results=("$loss_to_beat", "$bad_epochs"),
    )


# Data that the script keeps, and generators of its own.


def replay_deque(_plan, _chance):
    return Part(
        setup="$replay = collections.deque(maxlen=7)",
        before_forward="""
            $replay.append((x[0].clone(), y[0].clone()))
            old_x, old_y = random.choice($replay)
            x, y = torch.cat([x, old_x[None]]), torch.cat([y, old_y[None]])
        """,
        results=("$replay", "$replay.maxlen"),
    )


def replay_array(_plan, _chance):
    return Part(
        definitions="""
            class ReplayBuffer:
                def __init__(self, capacity):
                    self.rows = np.zeros((capacity, 5), dtype=np.float32)
                    self.added = 0

                def add(self, row):
                    self.rows[self.added % len(self.rows)] = row
                    self.added += 1

                def sample(self, count):
                    filled = min(self.added, len(self.rows))
                    return torch.from_numpy(self.rows[np.random.randint(filled, size=count)])
        """,
        setup="$replay = ReplayBuffer(capacity=16)",
        before_forward="""
            $replay.add(torch.cat([x[0], y[0]]).numpy())
            old = $replay.sample(2)
            x, y = torch.cat([x, old[:, :4]]), torch.cat([y, old[:, 4:]])
        """,
        results=("$replay.rows", "$replay.added"),
        listable=("replay",),
    )


def prefetched_batch(_plan, _chance):
    """The generator leaves out its own `sample_batch()` in a script that has this."""
    return Part(
        setup="$next_batch = sample_batch()",
        before_forward="x, y = $next_batch",
        after_backward="$next_batch = sample_batch()",
        results=("$next_batch",),
    )


def numpy_generator(_plan, chance):
    constructor = chance.choice(("default_rng", "RandomState"))
    return Part(
        setup=f"$numpy_rng = np.random.{constructor}(SEED)",
        before_forward="x = x * float($numpy_rng.uniform(0.8, 1.2))",
        results=("$numpy_rng.uniform()",),
    )


def torch_generator(_plan, _chance):
    return Part(
        setup="$noise = torch.Generator().manual_seed(SEED)",
        before_forward="x = x + 0.1 * torch.randn(x.shape, generator=$noise)",
        results=("$noise.get_state()",),
    )


def python_generator(_plan, _chance):
    return Part(
        setup="$coin = random.Random(SEED)",
        before_forward="""
            if $coin.random() < 0.5:
                x, y = -x, -y
        """,
        results=("$coin.random()",),
    )


# More that is trained.


def scaler(_plan, _chance):
    """The generator scales the loss and steps through the scaler in a script that has this."""
    return Part(
        setup='$scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=4)',
        results=("$scaler.state_dict()",),
        listable=("scaler",),
    )


def second_optimizer(_plan, _chance):
    return Part(
        setup="""
            $probe = nn.Linear(4, 1)
            $probe_optimizer = torch.optim.Adam($probe.parameters(), lr=0.01)
        """,
        after_backward="""
            $probe_optimizer.zero_grad()
            F.mse_loss($probe(x), prediction.detach()).backward()
            $probe_optimizer.step()
        """,
        results=("$probe.state_dict()", "$probe_optimizer.state_dict()"),
        listable=("probe", "probe_optimizer"),
    )


def unfrozen_layer(_plan, chance):
    return Part(
        setup="$model[0].requires_grad_(False)",
        epoch_top=f"""
            if epoch {chance.choice(("==", "==", ">="))} 1:
                $model[0].requires_grad_(True)
        """,
        results=("$model[0].weight.requires_grad",),
    )
