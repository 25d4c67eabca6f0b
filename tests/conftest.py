import gc
import os
import signal
import threading

import pytest

from tests.support import faulty_disk, internals
from tests.support.jobs import Job
from tests.support.processes import ROOT, Sandbox, shared_folder, wait_for
from tests.support.slurm import Cluster, unavailable

# Before any test module imports torch. With more threads, tiny models spend their time waiting for a core.
os.environ["OMP_NUM_THREADS"] = "1"

QUICK = (
    "tests/base/",
    "tests/checkpoint/",
    "tests/data/test_progress.py",
    "tests/job/ending/",
    "tests/job/slurm/test_client.py",
    "tests/job/state/",
    "tests/run/",
    "tests/signals/test_registry.py",
    "tests/training/",
    "tests/test_config.py",
    "tests/test_guard.py",
    "tests/test_package.py",
    "tests/test_structure.py",
)
"""`-m quick` runs the tests in these, except those in `SLOW` and those that are marked `slow` or `slurm`."""
SLOW = (
    "tests/checkpoint/test_manager.py::test_a_kill_at_any_stage",
    "tests/checkpoint/test_ranks.py",
    "tests/data/test_progress.py::test_a_loop_resumes_exactly_from_every_safe_point",
    "tests/training/test_spawn.py",
)
_WATCHED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="also run the long tests that .ci/matrix runs")


def pytest_configure():
    shared_folder()  # Before xdist starts its workers, so that they share their fork servers.
    os.environ.setdefault("TESTS_LAZY_GC", "1")  # See tests/support/site.


def pytest_ignore_collect(collection_path, config):
    """Spare the quick tier the imports of the other tests: Lightning's alone take seconds."""
    if config.option.markexpr == "quick":
        paths = [ROOT / entry for entry in QUICK]
        if not any(
            collection_path.is_relative_to(path) or path.is_relative_to(collection_path) for path in paths
        ):
            return True
    return None


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks through all that the test modules have imported.


@pytest.fixture
def sandbox(tmp_path):
    """Starts real processes in `tmp_path`, and fails the test if one is left."""
    box = Sandbox(tmp_path)
    yield box
    box.close()


@pytest.fixture
def as_new_jobs(monkeypatch):
    """Each guard in the test's own process stands for a job, so the second in a dir gets no subfolder."""
    internals.pretend_each_guard_has_a_new_process(monkeypatch)


@pytest.fixture
def job(sandbox):
    """A small real training job, with no scheduler."""
    return Job(sandbox)


@pytest.fixture
def slurm(sandbox, request):
    """A private cluster that submits from `sandbox.folder`, and fails the test if a job or process is left.

    `Cluster`'s options come from `@pytest.mark.slurm(grace_s=5)`, or from an indirect parameter.
    """
    if reason := unavailable():
        pytest.skip(reason)
    options = request.node.get_closest_marker("slurm").kwargs | getattr(request, "param", {})
    with Cluster(sandbox.folder, **options) as cluster:
        yield cluster
        cluster.poll(lambda: not cluster.unfinished(), lambda: f"the jobs {cluster.unfinished()} to end", 15)
        # Look before the cluster goes, as it takes whatever its jobs left behind with it.
        sandbox.close()


@pytest.fixture
def disk(tmp_path):
    """A mounted file system that can stall or fail. Name it last, so that it is unmounted first."""
    if reason := faulty_disk.unavailable():
        pytest.skip(reason)
    with faulty_disk.FaultyDisk(tmp_path / "disk") as mounted:
        yield mounted


def _is_for_the_soak(item, cases):
    place_in_the_grid = max(item.callspec.indices.values())
    return item.callspec.id in cases.args or place_in_the_grid % cases.kwargs.get("keep_one_in", 1) != 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if (cases := item.get_closest_marker("soak_cases")) and _is_for_the_soak(item, cases):
            item.add_marker("soak")
    wanted = {
        "soak": config.option.soak,
        "gpu": "gpu" in config.option.markexpr,
        "nodes": "nodes" in config.option.markexpr,
    }
    for marker, is_wanted in wanted.items():
        if not is_wanted:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
    for item in items:
        if "slurm" in item.fixturenames and not item.get_closest_marker("slurm"):
            item.add_marker("slurm")
        if item.nodeid.startswith(SLOW):
            item.add_marker("slow")
        if item.nodeid.startswith(QUICK) and not any(map(item.get_closest_marker, ("slow", "slurm"))):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def no_leaks(monkeypatch, tmp_path_factory):
    """Hide any surrounding Slurm job, and fail a test that leaves a handler or one of our threads."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "PREEMPT_", "_PREEMPT_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    before = [signal.getsignal(signum) for signum in _WATCHED]
    yield
    internals.forget_the_job()
    after = [signal.signal(signum, handler) for signum, handler in zip(_WATCHED, before, strict=True)]
    assert after == before

    def ours():
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("preempt")]

    wait_for(lambda: not ours(), lambda: f"the threads {ours()} to end", 5)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI everything is installed, so a skip there hides a test that should have run."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
