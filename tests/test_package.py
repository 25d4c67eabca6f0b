"""The public surface, and the manual's links."""

import inspect
import pkgutil
import re

import pytest

import preempt
from tests.support.processes import ROOT

SIGNATURES = {
    "Config": "(config=None, /, **options)",
    "Guard": "(config=None, /, **options)",
    "Guard.batches": "(self, loader, *, name='train', until_step=None)",
    "Guard.epochs": "(self, n, *, start=0)",
    "Guard.finish": "(self)",
    "Guard.on_checkpoint": "(self, fn)",
    "Guard.on_commit": "(self, fn)",
    "Guard.request_stop": "(self, reason='', *, requeue=True)",
    "Guard.resume": "(self, /, **objects)",
    "Guard.save": "(self, *, keep=True)",
    "Guard.should_stop": "(self)",
    "Guard.step": "(self)",
    "Guard.watch": "(self, *processes)",
    "integrations.lightning.PreemptCallback": "(config=None, **options)",
    "integrations.mlflow.start_run": "(guard, /, **options)",
    "integrations.submitit.attach": "(executor, config=None, /, **options)",
    "integrations.transformers.PreemptCallback": "(config=None, /, **options)",
    "integrations.wandb.init": "(guard, /, **options)",
    "ignore": "(obj)",
    "load": "(checkpoint, name, *, rank=0)",
    "per_rank": "(obj)",
    "pickled": "(obj)",
    "requeue": "()",
    "shield_worker": "(worker_id=0)",
    "signals.claim": "(sig, handler, *, owner)",
    "signals.owners": "()",
    "signals.subscribe": "(sig, fn)",
    "spawn": "(fn, args=(), nprocs=1)",
}
PROPERTIES = {f"Guard.{name}" for name in ("dir", "finished", "restarts", "run_id", "save_due", "steps")}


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
    assert [name for name, value in found.items() if not value.__doc__] == []


def test_all_but_the_documented_modules_are_private():
    names = {module.name for module in pkgutil.iter_modules(preempt.__path__) if module.name[0] != "_"}
    assert names == {"config", "errors", "guard", "integrations", "signals"}


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name} links to {target}"
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
    not_in_the_readme = {page.name for page in pages[1:] if f"docs/{page.name}" not in pages[0].read_text()}
    assert not_in_the_readme == {"index.md", "changelog.md"}  # Only the site has these.


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: preempt\.(\S+)", (ROOT / "docs/api.rst").read_text(), re.MULTILINE)
    top_level = {name for name in SIGNATURES if not name.startswith("Guard.")}
    assert set(listed) == top_level | {"Preempted", "PreemptError"}
