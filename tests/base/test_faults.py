import errno
import os

import pytest

from preempt._base import faults
from preempt._base.faults import Fault
from preempt._base.storage_errors import is_temporary_fault
from tests.support.events import raises
from tests.support.jobs import at

# Up to torch 2.12, every CUDA error ends like this.
HINTS = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below "
    "might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
NCCL = (
    "NCCL error in: ProcessGroupNCCL.cpp:3353, unhandled cuda error (run with NCCL_DEBUG=INFO for details), "
    "NCCL version 2.26.2\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)
ECC = f"CUDA error: uncorrectable ECC error encountered{HINTS}"


def of_a_file(code, name="shard-3.tar"):
    return OSError(code, os.strerror(code), name)


def after(earlier, error):
    error.__context__ = earlier
    return error


@pytest.mark.parametrize(
    ("text", "whose"),
    [
        (ECC, Fault.NODE),
        (f"CUDA error: uncorrectable NVLink error detected during the execution{HINTS}", Fault.NODE),
        (f"CUDA error: CUDA-capable device(s) is/are busy or unavailable{HINTS}", Fault.NODE),
        (f"CUDA error: unknown error{HINTS}", Fault.NODE),
        (f"{NCCL}Cuda failure 999 'unknown error'", Fault.NODE),
        ("NCCL Error 6: remote process exited or there was a network error", Fault.NODE),
        (f"{NCCL}Cuda failure 2 'out of memory'", Fault.SCRIPT),
        (f"{NCCL}Failed to CUDA calloc 10485760 bytes", Fault.SCRIPT),
        (f"{NCCL}Failed to CUDA calloc async 608 bytes", Fault.SCRIPT),
        (f"{NCCL}Failed to CUDA host alloc 2147483648 bytes", Fault.SCRIPT),
        (f"CUDA error: an illegal memory access was encountered{HINTS}", Fault.SCRIPT),
        (f"CUDA error: device-side assert triggered{HINTS}", Fault.SCRIPT),
        (f"CUDA error: invalid device ordinal{HINTS}", Fault.SCRIPT),
        ("NCCL Error 5: invalid usage", Fault.SCRIPT),
        ("Caught OSError in worker process 0.\nOSError: [Errno 116] Stale file handle", Fault.FILE_SYSTEM),
        ("Error while reading: Input/output error (os error 5)", Fault.FILE_SYSTEM),
    ],
)
def test_whose_fault_a_whole_message_is(text, whose):
    assert faults.of_text(text) is whose


@pytest.mark.parametrize(
    ("error", "whose", "is_tried_again"),
    [
        (of_a_file(errno.ECOMM), Fault.FILE_SYSTEM, True),
        (of_a_file(errno.EREMOTEIO), Fault.FILE_SYSTEM, True),
        (of_a_file(errno.EIO, "illegal/out of memory.tar"), Fault.FILE_SYSTEM, True),
        (of_a_file(errno.ETIMEDOUT), Fault.FILE_SYSTEM, True),
        (OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT)), Fault.UNCLEAR_IO, True),
        (of_a_file(errno.ENOENT), Fault.SCRIPT, False),
        (RuntimeError("PytorchStreamWriter failed writing file"), Fault.UNCLEAR_IO, True),
        (after(of_a_file(errno.ENOSPC), RuntimeError("unexpected pos 64 vs 0")), Fault.SCRIPT, False),
        (after(of_a_file(errno.EIO), ValueError("cannot read the shard")), Fault.FILE_SYSTEM, True),
        (after(RuntimeError(ECC), RuntimeError("the step has failed")), Fault.NODE, False),
        (after(RuntimeError("CUDA out of memory."), RuntimeError(ECC)), Fault.NODE, False),
        (after(RuntimeError("CUDA out of memory."), RuntimeError(NCCL)), Fault.SCRIPT, False),
        (ValueError("a bug"), Fault.SCRIPT, False),
    ],
)
def test_saves_and_failures_judge_an_error_and_its_causes_alike(error, whose, is_tried_again):
    assert (faults.of_error(error), is_temporary_fault(error)) == (whose, is_tried_again)


def test_where_nothing_would_start_the_job_again_it_is_an_error_like_any_other(job):
    job.run(at(3, raises(OSError(errno.ESTALE, "Stale file handle"))), codes=[1])
    assert job.events("end", "outcome") == ["failed"]
