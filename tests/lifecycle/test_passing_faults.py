import errno
import os

import pytest

from preempt._lifecycle import passing_faults
from tests.support.events import raises
from tests.support.jobs import at


@pytest.mark.parametrize(
    ("text", "whose"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "node"),
        ("CUDA error: uncorrectable NVLink error detected during the execution", "node"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "node"),
        ("ncclUnhandledCudaError: Call to CUDA function failed.", "node"),
        ("NCCL Error 6: remote process exited or there was a network error", "node"),
        ("Caught OSError in DataLoader worker process 0.\nOSError: [Errno 116] Stale file handle", "system"),
        ("Error while reading: Input/output error (os error 5)", "system"),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'", None),
        ("CUDA error: an illegal memory access was encountered", None),
        ("CUDA error: device-side assert triggered", None),
        ("[Errno 2] No such file or directory", None),
        ("NCCL Error 5: invalid usage", None),
    ],
)
def test_whose_fault_an_error_is(text, whose):
    found = passing_faults.in_text(text)
    assert (found and found.split()[-1]) == whose


def test_an_error_counts_with_its_causes():
    error = ValueError("cannot read the shard")
    error.__cause__ = OSError(errno.EIO, os.strerror(errno.EIO))
    assert passing_faults.behind(error) and not passing_faults.behind(ValueError("a bug"))


def test_where_nothing_would_start_the_job_again_it_is_an_error_like_any_other(job):
    job.run(at(3, raises(OSError(errno.ESTALE, "Stale file handle"))), codes=[1])
    assert job.events("end", "outcome") == ["failed"]
