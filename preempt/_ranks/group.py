"""The default process group, as far as we use it. Nothing here imports torch before the user has."""

from __future__ import annotations

import json
import re
import sys
import threading
from typing import TYPE_CHECKING, Any

from preempt._base.faults import causes
from preempt._torch import rank_device as devices

if TYPE_CHECKING:
    import torch

_BROKEN = re.compile(
    r"connection (closed|reset)|timed out|timeout|broken pipe|read error|remote process exited"
    r"|ncclRemoteError|ncclSystemError|was aborted|failed to recv",
    re.IGNORECASE,
)


def error_in_flight() -> Exception | None:
    """The error whose `finally` or `except` clauses the main thread is running, if it is the user's own."""
    held: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = held[1] if isinstance(held, tuple) else held  # A tuple before Python 3.12.
    return error if isinstance(error, Exception) and not is_broken_collective(error) else None


def is_broken_collective(error: BaseException | None) -> bool:
    """Whether the first error of a chain only says that a peer has gone or does not answer."""
    if error is None or "torch.distributed" not in sys.modules:
        return False
    import torch.distributed as dist

    error = [each for each in causes(error) if each is error or isinstance(each, Exception)][-1]
    from_torch = isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and "gloo" in str(error)
    )
    return from_torch and _BROKEN.search(str(error)) is not None


def broadcast(value: Any) -> Any:
    """Collective: rank 0's value, which travels as JSON."""
    import torch
    import torch.distributed as dist

    data = json.dumps(value).encode()
    length = torch.tensor([len(data)], device=_device())
    dist.broadcast(length, src=0)
    buffer = _as_tensor(data if dist.get_rank() == 0 else b"", int(length.item()))
    dist.broadcast(buffer, src=0)
    return json.loads(bytes(buffer.tolist()))


def gather(value: Any) -> list[Any]:
    """Collective: on rank 0, every rank's value; elsewhere, nothing."""
    import torch
    import torch.distributed as dist

    data = json.dumps(value).encode()
    longest = torch.tensor([len(data)], device=_device())
    dist.all_reduce(longest, op=dist.ReduceOp.MAX)
    mine = _as_tensor(data, int(longest.item()))
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)  # With NCCL, gather() would connect rank 0 to every other rank.
    return [json.loads(bytes(part.tolist())) for part in parts] if dist.get_rank() == 0 else []


def anyone(flag: bool) -> bool:
    """Collective: the ranks reduce their flags to rank 0, which broadcasts whether any was set."""
    import torch
    import torch.distributed as dist

    flags = torch.tensor([int(flag)], device=_device())
    dist.reduce(flags, dst=0, op=dist.ReduceOp.MAX)
    dist.broadcast(flags, src=0)
    return bool(flags.item())


def _as_tensor(data: bytes, length: int) -> torch.Tensor:
    import torch

    return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8).to(_device())


def device_kind() -> str:
    import torch.distributed as dist

    # The configuration reads "cpu:gloo,cuda:nccl", or just "cuda:nccl".
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def knows_its_device() -> bool:
    """Whether the tracked tensors or `init_process_group` have told which device is this rank's."""
    return _bound_device() is not None or devices.is_chosen(device_kind())


def _bound_device() -> torch.device | None:
    import torch.distributed as dist

    return getattr(dist.group.WORLD, "bound_device_id", None)


def _device() -> torch.device:
    import torch

    kind = device_kind()
    if kind == "cpu":
        return torch.device("cpu")
    return _bound_device() or torch.device(kind, devices.for_collectives(kind))
