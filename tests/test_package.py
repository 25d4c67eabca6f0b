"""The public surface, and the direction of imports."""

import ast
import importlib
import inspect
import re

import pytest

import preempt
from tests.support.processes import ROOT

SIGNATURES = {
    "Config": "(config=None, /, **options)",
    "Guard": "(config=None, /, **options)",
    "Guard.batches": "(self, loader, *, name='train', until_step=None)",
    "Guard.epochs": "(self, n)",
    "Guard.finish": "(self)",
    "Guard.on_checkpoint": "(self, fn)",
    "Guard.request_stop": "(self, reason='', *, requeue=True)",
    "Guard.resume": "(self, /, **objects)",
    "Guard.save": "(self)",
    "Guard.should_stop": "(self)",
    "Guard.step": "(self)",
    "Guard.watch": "(self, *processes)",
    "integrations.lightning.PreemptCallback": "(config=None, **options)",
    "integrations.submitit.attach": "(executor, config=None, /, **options)",
    "integrations.transformers.PreemptCallback": "(config=None, /, **options)",
    "per_rank": "(obj)",
    "requeue": "()",
    "shield_worker": "(worker_id=0)",
    "signals.claim": "(sig, handler, *, owner)",
    "signals.owners": "()",
    "signals.subscribe": "(sig, fn)",
    "spawn": "(fn, args=(), nprocs=1)",
}
PROPERTIES = {f"Guard.{name}" for name in ("dir", "finished", "restarts", "run_id", "steps")}

# A package may import only from those in earlier rows.
LAYERS = [
    {"notice", "_log", "_peers", "_process", "_waits", "_context", "_scheduler"},
    {"errors", "_outcome", "_threads", "_torch_private"},
    {"config"},
    {"signals", "sync", "checkpoint", "slurm"},
    {"_run", "_exact"},
    {"_lifecycle"},
    {"guard", "launch"},
    {"integrations", "_doctor", "_drill"},
    {"_demo"},
    {"cli"},
    {"__init__", "__main__"},
]


def public_names(holder, prefix=""):
    names = holder.__all__ if inspect.ismodule(holder) else [name for name in vars(holder) if name[0] != "_"]
    for name in names:
        value = getattr(holder, name)
        if not inspect.ismodule(value):
            yield prefix + name, value
        if inspect.ismodule(value) or value is preempt.Guard:
            yield from public_names(value, f"{prefix}{name}.")


def test_the_public_names_and_their_signatures():
    pytest.importorskip("transformers", reason="needs transformers, and so Python 3.11")
    found = dict(public_names(preempt))
    assert found.keys() == SIGNATURES.keys() | PROPERTIES | {"Preempted", "PreemptError"}
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(found[name]).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert str(bare) == expected, name


@pytest.mark.parametrize("package", ["checkpoint", "cli", "launch", "slurm", "sync"])
def test_the_other_packages_export_nothing(package):
    assert importlib.import_module(f"preempt.{package}").__all__ == []


def test_imports_point_down():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    upward = set()
    for path in (ROOT / "preempt").rglob("*.py"):
        home = path.relative_to(ROOT / "preempt").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "preempt":
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward |= {(home, each) for each in targets if each != home and level[each] >= level[home]}
    assert upward == set()


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"docs/{page.name}" in pages[0].read_text() for page in pages[1:])
