"""The rules of docs/internals.md that a reading of the source can check."""

import ast
import collections
import functools
import graphlib
import re

from preempt._training.phases import Phase
from tests.support.processes import ROOT

# A package may import only from those in earlier rows. The parts of `_job` and `_tools` count as packages.
LAYERS = [
    {"_base"},
    {"errors", "_torch"},
    {"config"},
    {"_hydra_schema"},
    {"signals", "_ranks", "_checkpoint", "_job.slurm"},
    {"_script", "_job.state"},
    {"_run", "_data"},
    {"_job.ending"},
    {"_job.supervisor"},
    {"_training"},
    {"guard"},
    {"integrations", "_tools.doctor", "_tools.drill"},
    {"_tools.demo"},
    {"_tools.selftest"},
    {"_tools.cli", "hydra_plugins"},
    {"__init__", "__main__"},
]
ABOVE_THE_GUARD = ("preempt.integrations", "preempt._tools.drill")


@functools.cache
def modules():
    paths = [*(ROOT / "preempt").rglob("*.py"), *(ROOT / "hydra_plugins").rglob("*.py")]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    return {
        name.removesuffix(".__init__"): ast.parse(path.read_text())
        for name, path in zip(names, paths, strict=True)
    }


def nodes(kind, prefix=""):
    return [
        (name, node)
        for name, tree in modules().items()
        if name.startswith(prefix)
        for node in ast.walk(tree)
        if isinstance(node, kind)
    ]


@functools.cache
def imports():
    """Which of our modules each one imports, be it late, only for types, or by a name in a string."""
    found = collections.defaultdict(set)
    for name, node in nodes(ast.ImportFrom):
        found[name] |= {
            each if (each := f"{node.module}.{alias.name}") in modules() else node.module
            for alias in node.names
        }
    for name, node in nodes(ast.Import):
        found[name] |= {alias.name for alias in node.names}
    for name, node in nodes(ast.Constant):
        if isinstance(node.value, str) and re.fullmatch(r"\w+(\.\w+)+(:\w+)?", node.value):
            found[name] |= {node.value.partition(":")[0], node.value.rpartition(".")[0]} - {"preempt"}
    return {name: targets & modules().keys() - {name} for name, targets in found.items()}


def package(module):
    first, second, third, *_ = *module.split("."), "__init__", "__init__"
    if first != "preempt":
        return first
    return f"{second}.{third}" if second in ("_job", "_tools") else second


def test_imports_point_down():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    pairs = {(package(name), package(target)) for name, targets in imports().items() for target in targets}
    upward = {(home, to) for home, to in pairs if home != to and level[to] >= level[home]}
    assert upward == {
        ("_tools.demo", "__init__"),  # The scripts of these two tools are like a user's.
        ("_tools.selftest", "__init__"),
        ("_base", "errors"),  # A failing file system raises a public error.
    }


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 100


def test_only_the_commands_know_of_the_drill():
    knowing = {name for name, tree in modules().items() if "drill" in ast.unparse(tree).lower()}
    assert {package(name) for name in knowing} == {
        f"_tools.{name}" for name in ("drill", "demo", "selftest", "cli")
    }


def test_the_core_reaches_slurm_through_one_module():
    users = {name for name, targets in imports().items() if "_job.slurm" in map(package, targets)}
    others = {name for name in users if not name.startswith(("preempt._job.slurm", "preempt._tools"))}
    assert others == {"preempt._job.state.job", "preempt.integrations._submitit.watcher"}


def test_the_code_that_calls_slurm_is_in_one_package_that_needs_no_torch(sandbox):
    commands = ("squeue", "scontrol", "sinfo")
    callers = {
        package(name)
        for name, node in nodes(ast.List)
        if node.elts and isinstance(node.elts[0], ast.Constant) and node.elts[0].value in commands
    }
    outside_a_job = {
        "_tools.doctor",
        "_tools.selftest",
        "_tools.cli",
        "integrations",
    }  # submitit's submitter.
    assert callers - outside_a_job == {"_job.slurm"}
    imported = {alias.name for _, node in nodes(ast.Import, "preempt._job") for alias in node.names}
    imported |= {node.module for _, node in nodes(ast.ImportFrom, "preempt._job")}
    assert {name for name in imported if name.partition(".")[0] == "torch"} == set()
    names = ", ".join(name for name in modules() if name.startswith("preempt._job"))
    process = sandbox.start("python", "-c", f"import sys, {names}; sys.exit('torch' in sys.modules)")
    assert process.wait() == 0, process.output


def test_only_one_module_looks_for_an_errors_causes_and_only_the_checkpoints_hash():
    assert {name for name, node in nodes(ast.Attribute) if node.attr == "__context__"} == {
        "preempt._base.faults"
    }
    hashing = {name for name, node in nodes(ast.Import) if node.names[0].name == "xxhash"}
    assert set(map(package, hashing)) == {"_checkpoint"}


def test_three_parties_end_a_job():
    callers = {
        name
        for name, node in nodes(ast.ImportFrom)
        if node.module == "preempt._job.ending.finalize"
        and "finalize" in (alias.name for alias in node.names)
    }
    assert {name.rpartition(".")[2] for name in callers} == {"requeuer", "job_end", "requeue"}


def test_adapters_and_the_drill_use_only_the_interface():
    used = {to for name, targets in imports().items() if name.startswith(ABOVE_THE_GUARD) for to in targets}
    core = {
        name.rpartition(".")[2] for name in used if package(name) in ("_training", "_job.ending", "_ranks")
    }
    in_a_guard = {"attempt", "observers", "phases"}
    assert core == {*in_a_guard, "finalize", "requeue", "listener", "decision", "spawn"}
    private = {
        (name, node.attr)
        for name, node in nodes(ast.Attribute, ABOVE_THE_GUARD)
        if node.attr.startswith("_") and re.search(r"\b_?(attempt|guard)$", ast.unparse(node.value))
    }
    assert private == set()


def test_a_frameworks_private_names_are_in_its_one_file():
    ours = {node.attr for _, node in nodes(ast.Attribute) if ast.unparse(node.value) == "self"}
    ours |= {node.name for _, node in nodes(ast.FunctionDef)} | {"_undo", "_preempt_seen"}
    users = {
        name
        for name, node in nodes(ast.Attribute, "preempt.integrations")
        if re.match("_[a-zA-Z]", node.attr) and node.attr not in ours
    }
    assert {name.rpartition(".")[2] for name in users} == {"private"}


def test_the_core_writes_no_attribute_from_outside_its_class():
    core = (
        "preempt._training",
        "preempt.guard",
        "preempt._ranks",
        "preempt._run.folder",
        "preempt._data.loops.progress",
    )
    writes = {
        ast.unparse(node)
        for _, node in nodes(ast.Attribute, core)
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self"
    }
    # The first write is in `Guard.step`, where a call would double the cost. `spawn` makes the second.
    assert writes == {"gate.steps", "error.__cause__"}


def test_no_two_classes_share_a_name():
    counts = collections.Counter(node.name for _, node in nodes(ast.ClassDef))
    assert {name for name, count in counts.items() if count > 1} == {"PreemptCallback"}  # Both are public.


def test_the_manual_lists_every_phase_and_thread():
    manual = (ROOT / "docs/internals.md").read_text()
    threads = {
        node.args[0].value
        for _, node in nodes(ast.Call)
        if ast.unparse(node.func).endswith(("threads.start", "Ticker"))
        and isinstance(node.args[0], ast.Constant)
    }
    assert len(threads) > 10
    names = threads | {phase.name.lower() for phase in Phase}
    assert {name for name in names if f"`{name}`" not in manual} == set()
