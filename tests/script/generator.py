"""Writes an ordinary training script for a seed. `python -m tests.script.generator SEED` prints it.

`plan.py` makes the seed's choices, `state.py` and `loaders.py` have the lines for each choice, and this
module puts them into the loops. The scripts take no care to be resumable, beyond using the guard.

A script writes its files to the folder `out`, and its final variables to `out/final.pt`. It stops after each
step that the environment's `STOP_AFTER` lists, as in `STOP_AFTER=3,7 python train.py`.
"""

import argparse
import ast
import random
import re
import textwrap
from pathlib import Path

from tests.script import state
from tests.script.loaders import LOADERS
from tests.script.part import Part
from tests.script.plan import BATCHES_BEFORE_BREAK, SAMPLING_LOOPS, choose

SCRIPT = "train.py"
VARIABLE = re.compile(r"\$(\w+)")
ASSIGNED_VARIABLE = re.compile(r"^ *\$(\w+) [+*]?= ", re.MULTILINE)
PREFIXES = {"globals": "", "main": "", "trainer": "self.", "helper_module": "experiment."}

IMPORTS = {
    "collections": "import collections",
    "copy": "import copy",
    "json": "import json",
    "os": "import os",
    "random": "import random",
    "time": "import time",
    "Path": "from pathlib import Path",
    "np": "import numpy as np",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "torchmetrics": "import torchmetrics",
    "nn": "from torch import nn",
    "DataLoader": "from torch.utils.data import DataLoader",
    "tqdm": "from tqdm import tqdm",
    "experiment": "import experiment",
    "monitor": "import monitor",
    "preempt": "import preempt",
}
"""By the name that each line defines."""

DATA = """
    random.seed(SEED)
    np.random.seed(SEED)
    torch.manual_seed(SEED)
    OUT = Path("out")
    OUT.mkdir(exist_ok=True)
    X = torch.randn(BATCHES * BATCH_SIZE, 4)
    Y = X.sum(dim=1, keepdim=True) / 2
"""
VALIDATE = """
    def validate(model):
        model.eval()
        with torch.no_grad():
            loss = F.mse_loss(model(X), Y + 0.5 * torch.randn(Y.shape))
        model.train()
        return loss.item()
"""
METER = """
    class Meter:
        def __init__(self):
            self.total = 0.0
            self.count = 0

        def update(self, value):
            self.total += value
            self.count += 1
"""
# The environment is read here, and not into a variable, so that a stopped run has no variable of its own.
STEP = """
    if str(guard.steps + 1) in os.environ.get("STOP_AFTER", "").split(","):
        guard.request_stop()
    guard.step()
"""
FOR_LINES = {
    "plain": "for {batch} in {batches}:",
    "tqdm": "for {batch} in tqdm({batches}):",
    "enumerate": "for i, {item} in enumerate({batches}):",
    "enumerate_tqdm": "progress = tqdm({batches})\nfor i, {item} in enumerate(progress):",
    "tqdm_enumerate": "for i, {item} in tqdm(enumerate({batches}), total=BATCHES):",
    "method": "for i, {item} in {batches}.enumerate():",
    "tqdm_method": "for i, {item} in tqdm({batches}.enumerate()):",
}


def tidy(text):
    return textwrap.dedent(text).strip()


def lines(*texts):
    """The texts that are not empty, one below the other."""
    return "\n".join(tidy(text) for text in texts if text)


def block(header, *body):
    return f"{header}\n{textwrap.indent(lines(*body), '    ')}"


def sections(*texts):
    """Like `lines`, with the two empty lines that belong between definitions."""
    return "\n\n\n".join(tidy(text) for text in texts if text)


def names_read_in(code):
    names = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Load)}


def names_defined_by(code):
    names = set()
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Assign):
            names.add(statement.targets[0].id)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
    return names


def with_imports(code, last_import=""):
    used = names_read_in(code)
    imports = [line for name, line in IMPORTS.items() if name in used]
    return f"{lines(*imports, last_import)}\n\n{code}\n"


def model_and_optimizer(chance):
    norm = chance.choice(("", "nn.BatchNorm1d(8), "))
    optimizer = chance.choice(
        ("SGD($model.parameters(), LR, momentum=0.9)", "AdamW($model.parameters(), LR)")
    )
    return Part(
        setup=f"""
            $model = nn.Sequential(nn.Linear(4, 8), {norm}nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
            $optimizer = torch.optim.{optimizer}
        """,
        results=("$model.state_dict()", "$optimizer.state_dict()"),
    )


def log_file(plan):
    """Every script logs its steps, so that a repeated, skipped or miscounted step shows in a file."""
    columns = "loss.item()" if plan.position is None else f"{plan.position}, loss.item()"
    return Part(
        setup='$log = open(OUT / "log.txt", "a", buffering=1)',
        after_update=f"print({columns}, file=$log)",
        after_validation='print("validation", epoch, val_loss, file=$log)',
    )


class Writer:
    """Writes the script of one plan. Its variables keep their `$` until `files` says where they live."""

    def __init__(self, plan):
        self.plan = plan
        self.chance = random.Random(f"text {plan.seed}")
        self.parts = [model_and_optimizer(self.chance), LOADERS[plan.loader](plan, self.chance)]
        # A batch that was fetched ahead must be unpacked before any other part changes `x`.
        names = sorted(plan.state, key=lambda name: name != "prefetched_batch")
        self.parts.append(log_file(plan))
        self.parts += [getattr(state, name)(plan, self.chance) for name in names]
        self.counts_micro_batches = plan.accumulates and plan.loader is not None and not plan.has_index
        if self.counts_micro_batches:
            self.parts.append(Part(setup="$micro_batches = 0", results=("$micro_batches",)))

    def at(self, place):
        """The lines that the parts have for one place, which is a field of `Part`."""
        return lines(*(getattr(part, place) for part in self.parts))

    # The body of the innermost loop.

    def forward_and_backward(self):
        plan = self.plan
        samples = plan.loop in SAMPLING_LOOPS and "prefetched_batch" not in plan.state
        loss = "(loss / 2)" if plan.accumulates else "loss"
        if "scaler" in plan.state:
            loss = f"$scaler.scale({loss.strip('()')})"
        return lines(
            "x, y = sample_batch()" if samples else "",
            self.at("before_forward"),
            "prediction = $model(x)",
            "loss = F.mse_loss(prediction, y)",
            f"{loss}.backward()",
            self.at("after_backward"),
            "meter.update(loss.item())" if plan.has_epoch_function else "",
        )

    def update(self):
        """The optimizer's step and all that follows it, with `guard.step()` somewhere among those lines."""
        plan = self.plan
        statements = [part.after_update for part in self.parts if part.after_update]
        most_above = len(statements) - 1 if plan.has_epochs else len(statements)
        above = self.chance.randint(0, most_above) if plan.has_lines_below_step else len(statements)
        if not plan.has_epochs:
            statements.append(self.periodic_validation(is_below_step=plan.has_lines_below_step))
        if not plan.has_lines_below_step:
            above = len(statements)
        return lines(
            self.at("before_update"),
            "$scaler.step($optimizer)\n$scaler.update()" if "scaler" in plan.state else "$optimizer.step()",
            "$optimizer.zero_grad()",
            *statements[:above],
            STEP,
            *statements[above:],
            self.break_below_step(),
        )

    def break_below_step(self):
        if self.plan.break_after == "steps":
            return block("if $global_step >= STEPS:", "break")
        if self.plan.break_after == "batches":
            return block(f"if i + 1 == {BATCHES_BEFORE_BREAK}:", "break")
        return ""

    def body(self):
        forward, update = self.forward_and_backward(), self.update()
        if not self.plan.accumulates:
            return lines(forward, update)
        if self.plan.loop in SAMPLING_LOOPS:
            return lines(block("for _ in range(2):", forward), update)
        if self.counts_micro_batches:
            return lines(forward, "$micro_batches += 1", block("if $micro_batches % 2 == 0:", update))
        return lines(forward, block("if (i + 1) % 2 == 0 or i + 1 == BATCHES:", update))

    def validation(self):
        return lines("val_loss = validate($model)", self.at("after_validation"))

    def periodic_validation(self, is_below_step):
        """In a loop over steps, this stands in for the end of an epoch."""
        if self.plan.loop == "range_steps":
            steps_done = "(t + 1)"
        elif self.plan.loop == "until_step":
            steps_done = "guard.steps" if is_below_step else "(guard.steps + 1)"
        else:
            steps_done = "$global_step"
        return block(
            f"if {steps_done} % BATCHES == 0:", f"epoch = {steps_done} // BATCHES", self.validation()
        )

    # The loops.

    def batches_loop(self):
        plan = self.plan
        until = ", until_step=STEPS" if plan.loop == "until_step" else ""
        batch, item = ("first", "first") if plan.loader == "index_array" else ("x, y", "(x, y)")
        header = FOR_LINES[plan.iteration].format(
            batch=batch, item=item, batches=f"guard.batches($loader{until})"
        )
        return block(header, self.body())

    def steps_loop(self):
        loop = self.plan.loop
        if loop == "until_step":
            return self.batches_loop()
        if loop == "range_steps":
            return block("for t in range(STEPS):", self.body())
        if loop == "while_steps":
            return block("while $global_step < STEPS:", self.body())
        leave = block("if $global_step >= STEPS:", "break")
        if self.plan.has_lines_below_step:
            return block("while True:", self.body(), leave)
        return block("while True:", leave, self.body())

    def epochs_loop(self, train):
        """`train` is the loop over the batches, or the call of the function that has it."""
        plan = self.plan
        body = lines(
            self.at("epoch_top"),
            train,
            "guard.save()" if plan.saves_after_batches else "",
            'print("mean loss", mean_loss, file=$log)' if plan.has_epoch_function else "",
            self.validation(),
        )
        if plan.loop == "while_epochs":
            return lines("epoch = 0", block("while $global_step < STEPS:", body, "epoch += 1"))
        if plan.break_after == "steps":
            body = lines(body, self.break_below_step())
        epochs = "guard.epochs(EPOCHS)" if plan.loop == "guard_epochs" else "range(EPOCHS)"
        return block(f"for epoch in {epochs}:", body)

    def epoch_function(self):
        """The definition of `train_one_epoch`, and the line that calls it."""
        home = self.plan.home
        body = lines("meter = Meter()", self.batches_loop())
        assigned = [f"${name}" for name in sorted(set(ASSIGNED_VARIABLE.findall(body)))]
        arguments, returned = ["guard", "epoch"], []
        if home == "main":  # The function cannot see the locals of `main()`, so they go in and come back.
            arguments += [f"${name}" for name in sorted(set(VARIABLE.findall(body)))]
            returned = assigned
        if home == "globals" and assigned:
            body = lines(f"global {', '.join(assigned)}", body)

        parameters = ["self", *arguments] if home == "trainer" else arguments
        definition = block(
            f"def train_one_epoch({', '.join(parameters)}):",
            body,
            f"return {', '.join(['meter.total / meter.count', *returned])}",
        )
        function = "self.train_one_epoch" if home == "trainer" else "train_one_epoch"
        return definition, f"{', '.join(['mean_loss', *returned])} = {function}({', '.join(arguments)})"

    # The whole script.

    def training(self, loops):
        """The guard's block and all that follows it."""
        listable = [name for part in self.parts for name in part.listable]
        listed = [name for name in listable if self.chance.random() < self.plan.listed_share]
        arguments = ", ".join(f"{name}=${name}" for name in ["model", "optimizer", *listed])
        ending = lines(
            'torch.save({"epoch": epoch, "model": $model.state_dict()}, OUT / "last.pt")',
            self.at("after_loops"),
            'print("test", validate($model), file=$log)',
        )
        inside, outside = (ending, "") if self.plan.ends_inside_guard else ("", ending)
        guarded = block(
            'with preempt.Guard(dir="run") as guard:', f"guard.resume({arguments})", loops, inside
        )
        return lines(guarded, outside, "$log.close()", self.final_variables())

    def final_variables(self):
        expressions = [expression for part in self.parts for expression in part.results]
        expressions += ["guard.steps", "random.random()", "np.random.rand()", "torch.rand(1)"]
        entries = [f'"{expression.replace("$", "")}": {expression},' for expression in expressions]
        return lines(block("final = {", *entries), "}", 'torch.save(final, OUT / "final.pt")')

    def preamble(self):
        plan = self.plan
        steps = plan.steps_after(plan.epochs)
        if plan.break_after == "steps":
            steps -= 1  # The run then ends inside an epoch.
        constants = f"""
            SEED = {plan.seed}
            EPOCHS = {plan.epochs}
            STEPS = {steps}
            BATCHES = {plan.batches}
            BATCH_SIZE = 4
            LR = 0.03
        """
        definitions = [part.definitions for part in self.parts]
        return sections(
            lines(constants, DATA), VALIDATE, METER if plan.has_epoch_function else "", *definitions
        )

    def files(self):
        plan, function = self.plan, ""
        if plan.has_epoch_function:
            function, call = self.epoch_function()
            loops = self.epochs_loop(call)
        elif plan.has_epochs:
            loops = self.epochs_loop(self.batches_loop())
        else:
            loops = self.steps_loop()
        preamble, setup, training = self.preamble(), self.at("setup"), self.training(loops)

        files = {name: tidy(text) + "\n" for part in self.parts for name, text in part.modules.items()}
        if plan.home == "helper_module":
            code = self.placed(sections(function, training))
            shared = ", ".join(sorted(names_defined_by(preamble) & names_read_in(code)))
            files["experiment.py"] = with_imports(sections(preamble, setup.replace("$", "")))
            files[SCRIPT] = with_imports(code, f"from experiment import {shared}")
        else:
            files[SCRIPT] = with_imports(
                self.placed(sections(preamble, self.in_home(setup, function, training)))
            )
        return files

    def in_home(self, setup, function, training):
        """The code of a script that keeps its state in its own file."""
        run_as_script = 'if __name__ == "__main__":'
        if self.plan.home == "main":
            return sections(function, block("def main():", setup, training), block(run_as_script, "main()"))
        if self.plan.home == "trainer":
            methods = [block("def __init__(self):", setup), function, block("def fit(self):", training)]
            trainer = block("class Trainer:", "\n\n".join(method for method in methods if method))
            return sections(trainer, block(run_as_script, "trainer = Trainer()", "trainer.fit()"))
        return sections(function, lines(setup, training))

    def placed(self, code):
        return code.replace("$", PREFIXES[self.plan.home])


def files(seed):
    """The text of `train.py` and of the modules that it imports, by file name."""
    return Writer(choose(seed)).files()


def listing(seed):
    """All files of a script as one text, for a person to read."""
    texts = files(seed)
    if len(texts) == 1:
        return texts[SCRIPT]
    return "\n".join(f"# ---- {name} ----\n{text}" for name, text in texts.items())


def write(seed, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files(seed).items():
        (folder / name).write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.script.generator", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--into", type=Path, metavar="FOLDER", help="write the files there, to run them")
    args = parser.parse_args()
    if args.into:
        write(args.seed, args.into)
    else:
        print(listing(args.seed), end="")
