"""A second kind of device, `acted`, with four indices, for testing where tensors go when there is no GPU.

Its tensors are real ones to torch: they have a device and a storage, and an operation that mixes devices
fails. Their memory is the host's, and the CPU's kernels do the work. It has no backward pass. A copy with
`non_blocking` happens only when its stream is waited for. `install` lasts until the process ends.
"""

import contextlib
import ctypes
import types

import torch
import torch.utils._device
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

COUNT = 4
to_host = []
"""The size in bytes of each copy from a device to the host."""
generators = [torch.Generator().manual_seed(index) for index in range(COUNT)]

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12
_state = types.SimpleNamespace(current=0, is_capturing=False, queued=[], libraries=[])
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _index(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return _state.current if index is None else index


def _on_device(host, index):
    """The same memory, under another device. torch has no other way to make a tensor with an index."""
    if not host.numel():
        return _on_device(torch.empty(1, dtype=host.dtype, device="cpu"), index)[:0].view(host.shape)
    capsule = torch.utils.dlpack.to_dlpack(host)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = _DLPACK_EXTENSION_DEVICE, index
    return torch.from_dlpack(capsule)


def _on_host(tensor):
    if not isinstance(tensor, torch.Tensor) or tensor.is_cpu:
        return tensor
    data = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(data.data_ptr(), torch.device("cpu"), data.nbytes())
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _synchronize():
    while _state.queued:
        target, source = _state.queued.pop(0)
        _on_host(target).copy_(_on_host(source))


@contextlib.contextmanager
def capture():
    """As in the capture of a CUDA graph, nothing may be copied to the host."""
    _state.is_capturing = True
    copies = len(to_host)
    try:
        yield
    finally:
        _state.is_capturing = False
    assert to_host[copies:] == [], "a copy to the host has broken the capture"


def _copy(target, source, non_blocking=False):
    if target.is_cpu:
        to_host.append(source.nbytes)
    _state.queued.append((target, source))
    if not non_blocking:
        _synchronize()
    return target


def _run_on_host(op, *args, **kwargs):
    _synchronize()
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    devices = {each.device for each in tensors if each.dim() or not each.is_cpu}
    if kwargs.get("device") is not None:
        devices, kwargs["device"] = {torch.device("acted", _index(kwargs["device"]))}, "cpu"
    if len(devices) != 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {devices}")
    (device,) = devices
    if op is torch.ops.aten._local_scalar_dense.default:  # That is `item()`.
        to_host.append(tensors[0].nbytes)
    if any(argument.name == "generator" for argument in op._schema.arguments):
        kwargs["generator"] = generators[device.index]
    twins = {id(each): _on_host(each) for each in tensors}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: twins[id(each)], (args, kwargs))
    given = {id(twins[id(each)]): each for each in tensors}

    def back(result):
        return given[id(result)] if id(result) in given else _on_device(result, device.index)

    return pytree.tree_map_only(torch.Tensor, back, op(*args, **kwargs))


def _set_storage(tensor, storage):
    return tensor.set_(storage, 0, [storage.nbytes() // tensor.element_size()], [1])


def install():
    backend = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        is_current_stream_capturing=lambda: _state.is_capturing,
        default_generators=generators,
        device_count=lambda: COUNT,
        current_device=lambda: _state.current,
        set_device=lambda device: vars(_state).update(current=_index(device)),
        memory_allocated=lambda device=None: 0,
        manual_seed_all=lambda seed: [each.manual_seed(seed) for each in generators],
        get_rng_state=lambda device=None: generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[_index(device)].set_state(state),
    )
    _setup_privateuseone_for_python_backend("acted", backend)
    aten, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _state.libraries += [aten, rest]
    rest.fallback(_run_on_host, "PrivateUse1")
    aten.impl("_copy_from", lambda source, target, *args: _copy(target, source, *args), "PrivateUse1")
    aten.impl("set_.source_Storage", _set_storage, "PrivateUse1")
    for name in (
        "as_strided.default",
        "view.default",
        "_reshape_alias.default",
        "set_.source_Storage_storage_offset",
    ):
        packet, overload = name.split(".")
        op = getattr(getattr(torch.ops.aten, packet), overload)
        aten.impl(op, lambda *args, op=op, **kwargs: op.redispatch(_CPU, *args, **kwargs), "PrivateUse1")
    # torch computes most results into an empty tensor that it then resizes, and ours cannot grow.
    for name in ("add", "sub", "mul", "div"):
        for op in (getattr(torch.ops.aten, name).Tensor, getattr(torch.ops.aten, f"{name}_").Tensor):
            aten.impl(op, lambda *args, op=op, **kwargs: _run_on_host(op, *args, **kwargs), "PrivateUse1")
    for op in (
        torch.ops.aten.sum.default,
        torch.ops.aten.sum.dim_IntList,
        torch.ops.aten.stack.default,
        torch.ops.aten.isfinite.default,
        torch.ops.aten.nan_to_num.default,
    ):
        aten.impl(op, lambda *args, op=op, **kwargs: _run_on_host(op, *args, **kwargs), "PrivateUse1")
    # A back end in Python has no allocator, no streams and no pinned memory.
    torch.UntypedStorage.clone = lambda data: (
        torch.empty(0, dtype=torch.uint8, device=data.device).set_(data).clone().untyped_storage()
    )
    torch.accelerator.current_stream = lambda _device=None: types.SimpleNamespace(synchronize=_synchronize)
    torch.utils._device._device_constructors()  # This notes the real `empty`, for `set_default_device`.
    empty = torch.empty
    torch.empty = lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)
