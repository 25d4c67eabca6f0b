"""The rules of docs/internals.md that a reading of the source can check."""

import ast
import collections
import functools
import graphlib
import re

from preempt._lifecycle.phases import Phase
from tests.support.processes import ROOT

# A package may import only from those in earlier rows.
LAYERS = [
    {"_faults", "_job_variables", "_patches", "_stacks", "_supervisor_search", "_waits"},
    {
        "notice",
        "_imports",
        "_log",
        "_peers",
        "_process",
        "_context",
        "_scheduler",
        "_torch_versions",
    },
    {"_rank"},
    {"_probe"},
    {"errors", "_outcome", "_threads", "_torch_private", "_device"},
    {"config"},
    {"_hydra_schema"},
    {"signals", "sync", "checkpoint", "slurm"},
    {"_script"},
    {"_run", "_exact"},
    {"_lifecycle"},
    {"guard", "launch"},
    {"integrations", "_doctor", "_drill"},
    {"_demo"},
    {"_selftest"},
    {"cli", "hydra_plugins"},
    {"__init__", "__main__"},
]
ABOVE_THE_GUARD = ("preempt.integrations", "preempt._drill")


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
    first, second, *_ = *module.split("."), "__init__"
    return second if first == "preempt" else first


def test_imports_point_down():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    pairs = {(package(name), package(target)) for name, targets in imports().items() for target in targets}
    upward = {(home, to) for home, to in pairs if home != to and level[to] >= level[home]}
    assert upward == {("_demo", "__init__"), ("_selftest", "__init__")}  # Their scripts are like a user's.


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 100


def test_only_the_commands_know_of_the_drill():
    knowing = {name for name, tree in modules().items() if "drill" in ast.unparse(tree).lower()}
    assert {package(name) for name in knowing} == {"_drill", "_demo", "_selftest", "cli"}


def test_the_core_reaches_slurm_through_one_module():
    users = {name for name, targets in imports().items() if "slurm" in map(package, targets)}
    others = {name for name in users if package(name) not in ("slurm", "_doctor", "_selftest", "cli")}
    assert others == {"preempt._run.job", "preempt.integrations._submitit.watcher"}


def test_the_code_that_calls_slurm_is_in_one_package_that_needs_no_torch(sandbox):
    commands = ("squeue", "scontrol", "sinfo")
    callers = {
        package(name)
        for name, node in nodes(ast.List)
        if node.elts and isinstance(node.elts[0], ast.Constant) and node.elts[0].value in commands
    }
    outside_a_job = {"_doctor", "_selftest", "cli", "integrations"}  # The last is submitit's submitter.
    assert callers - outside_a_job == {"slurm"}
    names = ", ".join(name for name in modules() if package(name) == "slurm")
    process = sandbox.start("python", "-c", f"import sys, {names}; sys.exit('torch' in sys.modules)")
    assert process.wait() == 0, process.output


def test_only_one_module_looks_for_an_errors_causes_and_only_the_checkpoints_hash():
    assert {name for name, node in nodes(ast.Attribute) if node.attr == "__context__"} == {"preempt._faults"}
    hashing = {name for name, node in nodes(ast.Import) if node.names[0].name == "xxhash"}
    assert set(map(package, hashing)) == {"checkpoint"}


def test_three_parties_end_a_job():
    callers = {
        name
        for name, node in nodes(ast.ImportFrom)
        if node.module == "preempt._lifecycle.finalize" and "finalize" in (alias.name for alias in node.names)
    }
    assert {name.rpartition(".")[2] for name in callers} == {"finalizer", "job_end", "requeue"}


def test_adapters_and_the_drill_use_only_the_interface():
    used = {to for name, targets in imports().items() if name.startswith(ABOVE_THE_GUARD) for to in targets}
    core = {name.rpartition(".")[2] for name in used if package(name) in ("_lifecycle", "sync")}
    in_a_guard = {"attempt", "observers", "phases"}
    assert core == {*in_a_guard, "finalize", "requeue", "listener", "decision"}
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
        "preempt._lifecycle",
        "preempt.guard",
        "preempt.sync",
        "preempt._run.folder",
        "preempt._exact.progress",
    )
    writes = {
        ast.unparse(node)
        for _, node in nodes(ast.Attribute, core)
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self"
    }
    assert writes == {"gate.steps"}  # It is in `Guard.step`, where a call would double the cost.


def test_no_two_classes_share_a_name():
    counts = collections.Counter(node.name for _, node in nodes(ast.ClassDef))
    assert {name for name, count in counts.items() if count > 1} == {"PreemptCallback"}  # Both are public.


def test_the_manual_lists_every_phase_and_thread():
    manual = (ROOT / "docs/internals.md").read_text()
    threads = {
        node.args[0].value
        for _, node in nodes(ast.Call)
        if ast.unparse(node.func).endswith(("_threads.start", "Ticker"))
        and isinstance(node.args[0], ast.Constant)
    }
    assert len(threads) > 10
    names = threads | {phase.name.lower() for phase in Phase}
    assert {name for name in names if f"`{name}`" not in manual} == set()
