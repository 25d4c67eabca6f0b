"""The few collectives that we run on torch's default process group, and the errors that collectives raise.

Nothing here imports torch before the user's script has done so.
"""

from __future__ import annotations

import json
import re
import sys
import threading
from typing import TYPE_CHECKING, Any

from preempt._base.faults import causes
from preempt._torch import rank_device

if TYPE_CHECKING:
    import torch

_PEER_IS_GONE = re.compile(
    r"connection (closed|reset)|timed out|timeout|broken pipe|read error|remote process exited"
    r"|ncclRemoteError|ncclSystemError|was aborted|failed to recv",
    re.IGNORECASE,
)
"""The words with which Gloo, NCCL and the store say that another rank has gone or does not answer."""


# Errors.


def error_in_flight() -> Exception | None:
    """Return the error whose `finally` or `except` clause the main thread is running, if there is one.

    A broken collective does not count, because its cause is on another rank.
    """
    error: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    if isinstance(error, tuple):  # Before Python 3.12, we get the type, the error and its traceback.
        error = error[1]
    if isinstance(error, Exception) and not is_broken_collective(error):
        return error
    return None


def is_broken_collective(error: BaseException | None) -> bool:
    """Whether the first error in the chain of `error` only says that another rank is gone or silent."""
    if error is None or "torch.distributed" not in sys.modules:
        return False
    import torch.distributed as dist

    chain = [each for each in causes(error) if each is error or isinstance(each, Exception)]
    first_error = chain[-1]
    # Gloo raises a plain RuntimeError.
    is_from_gloo = isinstance(first_error, RuntimeError) and "gloo" in str(first_error)
    is_from_torch = is_from_gloo or isinstance(first_error, dist.DistError)
    return is_from_torch and _PEER_IS_GONE.search(str(first_error)) is not None


# Collectives. Every rank must call them in the same order, on the training thread. Values travel as JSON.


def broadcast(value: Any) -> Any:
    """Return rank 0's `value` on every rank."""
    import torch
    import torch.distributed as dist

    data = json.dumps(value).encode()
    length = torch.tensor([len(data)], device=_device())
    dist.broadcast(length, src=0)
    if dist.get_rank() != 0:
        data = b""
    buffer = _padded_tensor(data, int(length.item()))
    dist.broadcast(buffer, src=0)
    return json.loads(bytes(buffer.tolist()))


def gather(value: Any) -> list[Any]:
    """Return the values of all ranks on rank 0, and an empty list on the other ranks."""
    import torch
    import torch.distributed as dist

    data = json.dumps(value).encode()
    longest = torch.tensor([len(data)], device=_device())
    dist.all_reduce(longest, op=dist.ReduceOp.MAX)
    own_part = _padded_tensor(data, int(longest.item()))
    parts = [torch.empty_like(own_part) for _ in range(dist.get_world_size())]
    # `dist.gather` would be the obvious call, but with NCCL it connects rank 0 to every other rank.
    dist.all_gather(parts, own_part)
    if dist.get_rank() != 0:
        return []
    return [json.loads(bytes(part.tolist())) for part in parts]


def anyone(flag: bool) -> bool:
    """Return on every rank whether `flag` is true on any rank."""
    import torch
    import torch.distributed as dist

    flags = torch.tensor([int(flag)], device=_device())
    dist.reduce(flags, dst=0, op=dist.ReduceOp.MAX)
    dist.broadcast(flags, src=0)
    return bool(flags.item())


def _padded_tensor(data: bytes, length: int) -> torch.Tensor:
    """Return `data` as a tensor of `length` bytes. It is padded with spaces, which JSON ignores."""
    import torch

    return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8).to(_device())


# The device on which our collectives run.


def device_kind() -> str:
    """Return the type of that device, such as "cuda". It is "cpu" if the group has a backend for the CPU."""
    import torch.distributed as dist

    # The configuration reads "cpu:gloo,cuda:nccl", or just "cuda:nccl".
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def knows_its_device() -> bool:
    """Whether the tracked tensors or `init_process_group` have told which device is this rank's."""
    return _bound_device() is not None or rank_device.is_chosen(device_kind())


def _bound_device() -> torch.device | None:
    """Return the `device_id` that the script has given to `init_process_group`, if any."""
    import torch.distributed as dist

    return getattr(dist.group.WORLD, "bound_device_id", None)


def _device() -> torch.device:
    import torch

    kind = device_kind()
    if kind == "cpu":
        return torch.device("cpu")
    return _bound_device() or torch.device(kind, rank_device.for_collectives(kind))
