"""The CUDA and NCCL paths, on one card or more: `pytest -m gpu`.

The tests of a training also have a twin on the CPU, which shows that they work as tests.
"""

import json
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoint.helpers import JOBS
from tests.support.events import at, awaits_save, encode, raises
from tests.support.jobs import recorded, results, send
from tests.support.processes import calling, free_port
from tests.tools.conftest import Commands

JOB = Path(__file__).with_name("job.py")
needs_a_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device"),
]


@pytest.fixture(params=[pytest.param("cuda", marks=needs_a_gpu), "cpu"])
def ranks(request, sandbox):
    """Runs the job, and returns its output. On a GPU it starts cold, as a fork may not use CUDA."""

    def run(*events, codes, folder="run", options=(), **spec):
        scenario = encode(*events, options={"dir": folder, **dict(options)}, **spec)
        if request.param == "cpu":
            started = sandbox.ranks(JOB, scenario, size=len(codes), env={"JOB_DEVICE": "cpu"})
        else:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": len(codes)}
            each = ({**env, "RANK": rank} for rank in range(len(codes)))
            started = [sandbox.start(sys.executable, JOB, scenario, env=env) for env in each]
        found = [process.wait(120) for process in started]
        output = "".join(process.output for process in started)
        assert found == codes and "is not what was saved" not in output, output
        return output

    return run


@pytest.mark.parametrize(
    ("size", "spec"),
    [
        (1, {"graph": True}),
        (2, {"amp": True}),
        (2, {"wrap": "fsdp2"}),
        (2, {"wrap": "FULL"}),
        (2, {"wrap": "SHARDED"}),
    ],
    ids=["CUDA graph", "DDP", "FSDP2", "FSDP1", "FSDP1 sharded"],
)
@pytest.mark.soak_cases("cpu-FSDP1", "cpu-FSDP1 sharded")
def test_a_warning_on_one_rank_and_an_exact_resume(ranks, sandbox, size, spec):
    ranks(codes=[0] * size, folder="whole", **spec)
    expected = results(sandbox.folder)
    ranks(send("USR2", 4, rank=size - 1), codes=[75] * size, options={"save_every_steps": 2}, **spec)
    assert "resumed at step" in ranks(codes=[0] * size, **spec)
    assert results(sandbox.folder) == expected


def test_a_killed_rank_costs_only_the_steps_since_the_background_save(ranks, sandbox):
    ranks(codes=[0, 0], folder="whole")
    expected = results(sandbox.folder)
    events = at(5, awaits_save(3), rank=1), send("KILL", 5, rank=1)
    ranks(*events, codes=[75, -9], options={"save_every_steps": 3, "peer_timeout_s": 10})
    ranks(codes=[0, 0])
    assert results(sandbox.folder) == expected and recorded(sandbox.folder / "run", "resume", "step") == [
        0,
        3,
    ]


def test_after_one_ranks_error_the_other_ends_too(ranks):
    output = ranks(at(3, raises(ValueError("a bug")), rank=1), codes=[1, 1], options={"peer_timeout_s": 10})
    assert "rank 1" in output and "a bug" in output


@pytest.fixture(params=[pytest.param("cuda", marks=needs_a_gpu), "acted"])
def check(request, sandbox):
    """Runs some checks of `on_a_device.py`. The twin has a device that is acted on the CPU."""
    pytest.importorskip("tests.support.acted_device", exc_type=ImportError)  # An older torch cannot act one.

    def run(*names):
        arguments = JOB.with_name("on_a_device.py"), request.param, *names
        is_real = request.param == "cuda"
        process = sandbox.start(sys.executable, *arguments) if is_real else sandbox.python(*arguments)
        assert process.wait(120) == 0, process.output

    return run


def test_a_run_resumes_exactly_under_a_default_device(check):
    check("resumes_exactly", "tells_other_data_apart")


def test_nothing_waits_for_the_device_in_an_idle_step_or_in_a_capture(check):
    check(
        "an_idle_step_does_not_synchronize",
        "a_stop_waits_for_the_end_of_a_capture",
        "a_loop_inside_a_capture_is_left_alone",
    )


@pytest.mark.parametrize(("has_tensors_there", "broadcasts"), [(True, 1), (False, 0)])
def test_resume_uses_the_default_group_unless_a_rank_would_guess_its_device(
    sandbox, has_tensors_there, broadcasts
):
    def job():
        import torch.distributed as dist

        import preempt
        from preempt._ranks import group
        from preempt._torch import rank_device
        from tests.support.internals import pretend_collectives_need_a_device

        pretend_collectives_need_a_device()
        dist.init_process_group("gloo")
        rank_device.is_chosen = lambda _: has_tensors_there or dist.get_rank() == 0
        sent, broadcast = [], group.broadcast
        group.broadcast = lambda value: sent.append(broadcast(value))
        with preempt.Guard(dir="run") as guard:
            guard.resume(state={"n": 0})
            assert len(sent) == broadcasts
        dist.destroy_process_group()

    started = sandbox.ranks(*calling(job))
    assert started.wait() == [0, 0], started.output


class TestOnlyOnAGpu:
    pytestmark = needs_a_gpu

    def test_every_tensor_and_generator_returns_to_its_device(self, sandbox):
        process = sandbox.start(sys.executable, JOBS / "devices.py", "cuda")
        assert process.wait(120) == 0, process.output

    def test_the_selftest_passes(self, sandbox):
        output = Commands(sandbox).run("selftest", "--local", "--json", "--size", 64)
        report = json.loads(output[output.index("{") :])
        passed = {check["name"] for check in report["checks"] if check["result"] == "passed"}
        assert passed == {"warning", "kill", "GPUs"}
