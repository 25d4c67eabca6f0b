"""Every benchmark runs at a tiny size, and prints all its rows. Whether a timing meets its target is not
checked here.
"""

import importlib.util
import re

import pytest

from benchmarks._report import Report
from benchmarks.survival.__main__ import CONTENDERS, LAUNCH, judge_finished, steps
from tests.support.processes import ROOT
from tests.support.slurm import unavailable

FOLDER = ROOT / "benchmarks"
LIGHTNING = ("preempt.integrations.lightning", "torchdata.stateful_dataloader")
needs_slurm = pytest.mark.skipif(bool(unavailable()), reason=str(unavailable()))


def run_tiny(sandbox, name, preload=(), options=()):
    script = FOLDER / name / "__main__.py" if (FOLDER / name).is_dir() else FOLDER / f"{name}.py"
    benchmark = sandbox.python(script, "--tiny", *options, preload=preload)
    assert benchmark.wait(300) == 0, benchmark.output
    return benchmark.output


def targets(output):
    """The (label, figure) of each row that has a target."""
    rows = re.findall(r"^(.*?) +([\d.]+)(?:[ ,][\w .]+)?  (?:ok|MISSED) \(.+\)$", output, re.MULTILINE)
    return [(label, float(figure)) for label, figure in rows]


def titles(output):
    return [label.partition(":")[0] for label, _ in targets(output)]


def test_no_benchmark_is_left_out():
    found = {path.stem for path in FOLDER.glob("[!_]*.py")}
    found |= {path.parent.name for path in FOLDER.glob("*/__main__.py")}
    assert found, FOLDER
    assert {name for name in found if f"test_{name}" not in globals()} == set()
    docs = (ROOT / "docs/benchmarks.md").read_text()
    assert set(re.findall(r"python -m benchmarks\.([a-z_]+)", docs)) == found


@pytest.mark.parametrize(("tiny", "met", "code"), [(False, False, 1), (False, True, 0), (True, False, 0)])
def test_a_missed_target_is_the_exit_code_at_full_size_only(tiny, met, code):
    report = Report(tiny)
    report.row("a figure", "2", met, "at most 1")
    with pytest.raises(SystemExit) as leaving:
        report.exit()
    assert leaving.value.code == code


def test_batches(sandbox):
    loaders = ["shuffled loader", "list", "stream", "custom sampler", "one worker"]
    loops = ["enumerate", "ten short epochs", "range", "while"]
    assert titles(run_tiny(sandbox, "batches")) == [*loaders, *loops, "shuffle=True", "DistributedSampler"]


@pytest.mark.parametrize(
    ("interfaces", "commands"),
    [
        (["guard", "accelerate"], []),
        pytest.param(["lightning", "trainer", "submitit"], ["drill", "status"], marks=pytest.mark.soak),
    ],
    ids=["plain loops", "the rest"],
)
def test_interfaces(sandbox, interfaces, commands):
    if not importlib.util.find_spec("peft"):
        pytest.skip("needs peft")
    output = run_tiny(sandbox, "interfaces", options=["--models", "lora", "--only", *interfaces, *commands])
    rows = re.findall(r"^(\w+), (.*): [\d.]+ s over [\d.]+ s +[\d.]+$", output, re.MULTILINE)
    measures = ["start", "step", "first save", "resume", "later save"]
    expected = [(name, f"lora, {measure}") for name in interfaces for measure in measures]
    assert rows[: len(expected)] == expected
    assert [name for name, _ in rows[len(expected) :]] == commands


def test_variables(sandbox):
    assert len(set(titles(run_tiny(sandbox, "variables")))) == 6


def test_doctor(sandbox):
    assert len(titles(run_tiny(sandbox, "doctor"))) == 2


def test_checkpoints(sandbox):
    output = run_tiny(sandbox, "checkpoints", LIGHTNING)
    assert "12.0 MiB of state" in output
    assert titles(output) == [
        "Save",
        "Save",
        "Save of a hook's file",
        "Peak extra memory",
        "Background stall, first",
        "Background stall, later",
        "Verified load",
        *["Four ranks"] * 3,
    ]


def test_states(sandbox):
    rows = titles(run_tiny(sandbox, "states"))
    assert rows == [shape for shape in ("replay", "history", "experts", "dense", "frozen") for _ in range(3)]


def test_memory(sandbox):
    assert titles(run_tiny(sandbox, "memory")) == ["2 replicated"] * 5 + ["2 sharded"] * 5


def test_lightning_overhead(sandbox):
    output = run_tiny(sandbox, "lightning_overhead", LIGHTNING)
    assert titles(output) == [
        "Two ranks, whole fit",
        "With 5 validations",
        "Save",
        "Save",
        "Peak extra memory",
    ]


def test_idle(sandbox):
    starts = ["a Python that imports preempt", "preempt run, until its command runs"]
    assert titles(run_tiny(sandbox, "idle")) == ["broadcast / step", "all_gather / step", *starts]


def test_failures(sandbox):
    assert "a rank raises; the others in a Gloo collective" in titles(run_tiny(sandbox, "failures"))


@pytest.mark.slurm
@needs_slurm
@pytest.mark.soak
def test_scale(sandbox):
    figures = dict(targets(run_tiny(sandbox, "scale")))
    assert 0 < figures.pop("1 real ranks: calls to Slurm in two attempts") <= 6
    rounds = [f"{size} ranks, notice on {who}" for size in (2, 4) for who in ("one", "all")]
    assert list(figures) == [
        f"{each}: {what}" for each in rounds for what in ("step agreed", "traffic a rank")
    ]
    assert all(figures[f"{each}: traffic a rank"] > 0 for each in rounds)


@pytest.mark.slurm
@needs_slurm
@pytest.mark.soak
def test_chaos(sandbox):
    output = run_tiny(sandbox, "chaos")
    assert "where: local 1, on Slurm 1\n" in output
    assert "trials: exact 2\n" in output


@pytest.mark.slurm
@needs_slurm
@pytest.mark.soak
def test_survival(sandbox):
    assert "| `scancel` | cancelled; saved |\n" in run_tiny(sandbox, "survival")


@pytest.mark.soak
@pytest.mark.slurm
@needs_slurm
def test_goodput(sandbox):
    output = run_tiny(sandbox, "goodput")
    assert titles(output) == ["Defaults", "Under srun"] and "preempt: lost of" in output


@pytest.mark.parametrize("who", [who for who in CONTENDERS if who.endswith("-tuned")])
def test_the_other_contenders_of_survival_train(sandbox, who):
    env = {"CONTENDER": who, "SURVIVAL_HOME": sandbox.folder}
    ranks = sandbox.ranks(LAUNCH, "train", env=env, preload=LIGHTNING)
    assert ranks.wait() == [0, 0], ranks.output
    assert [step for _, step, _ in steps(sandbox.folder)] == list(range(128))
    assert (sandbox.folder / "last.ckpt").exists()
    assert (
        judge_finished(sandbox.folder, ("another digest", steps(sandbox.folder))) == "runs on; other weights"
    )
