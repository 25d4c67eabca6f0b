"""The memory and time that a stop's save and a resume take, with one rank and four, replicated and sharded.

    python -m benchmarks.memory --size 1GiB
    python -m benchmarks.memory --device cuda

The state is a model with its Adam moments. Memory is the growth of the resident peak over what training
holds, on the worst rank, as a share of that rank's state. Each resume is in a new process. Its time includes
the checksums; its peer's is `torch.load` and the two `load_state_dict` calls. With `--device cuda` the rows
also have the device's memory, and every rank needs a GPU of its own.
"""

import ctypes
import json
import os
import re
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import preempt
from benchmarks._report import Report, parser
from benchmarks._sizes import TINY_SIZE, WIDTH, add_options, layers_for
from preempt._base.log import log, size_text
from preempt._checkpoint.encoding import tree


class Measured:
    """The time of a block, and the peak of its memory over what is held at its start, or at its end."""

    def __init__(self, device):
        self._on_gpu = device.type == "cuda"

    def _sizes(self):
        status = Path("/proc/self/status").read_text()
        return [int(re.search(rf"{name}:\s*(\d+)", status)[1]) << 10 for name in ("VmRSS", "VmHWM")]

    def _settle(self):
        if self._on_gpu:
            torch.cuda.synchronize()
        ctypes.CDLL(None).malloc_trim(0)
        return self._sizes()[0], torch.cuda.memory_allocated() if self._on_gpu else 0

    def __enter__(self):
        dist.barrier()
        self._before = self._settle()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_):
        if self._on_gpu:
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self._began
        self._peak = self._sizes()[1], torch.cuda.max_memory_allocated() if self._on_gpu else 0

    def figures(self, name, grows_by=0):
        """`grows_by` is the state that a resume brings and training would hold too: Adam's moments."""
        host, device = (peak - before for peak, before in zip(self._peak, self._before, strict=True))
        host, device = (host, device - grows_by) if self._on_gpu else (host - grows_by, 0)
        return {f"{name}_s": self.seconds, f"{name}_host": max(host, 0), f"{name}_device": max(device, 0)}


def local_tensors(state):
    return [getattr(each, "to_local", each.detach)() for each in tree.find(state, torch.is_tensor).values()]


def build(size, device, sharded):
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),)) if sharded else None
    for _ in range(layers_for(size)):
        layer = torch.nn.Linear(WIDTH, WIDTH, device=device)
        model.append(fully_shard(layer, mesh=mesh) if sharded else layer)
    return model, torch.optim.Adam(model.parameters())


def save(folder, model, optimizer, device, sharded):
    with preempt.Guard(dir=folder / "run") as guard:
        with Measured(device) as start:
            guard.resume(model=model, optimizer=optimizer)
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        optimizer.zero_grad()
        guard.step()
        with Measured(device) as ours:
            guard.save()
        figures = start.figures("start") | ours.figures("save")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        tensors, rank = local_tensors(state), dist.get_rank()
        figures |= {"state": sum(each.nbytes for each in tensors), "largest": max(t.nbytes for t in tensors)}
        writes, on_host = sharded or rank == 0, [each.cpu() for each in tensors]
        os.sync()
        with Measured(device) as raw, (folder / f"raw-{rank}").open("wb") as file:
            file.writelines(each.detach().numpy() for each in on_host if writes)
            file.flush()
            os.fsync(file.fileno())
        del on_host
        (folder / f"raw-{rank}").unlink()
        with Measured(device) as plain:
            if writes:
                torch.save(state, folder / f"plain-{rank}.pt")
        os.sync()
        with Measured(device) as background:
            dcp.async_save(state, checkpoint_id=folder / "dcp").result()
        return figures | raw.figures("raw") | plain.figures("torch_save") | background.figures("async_save")


def resume(folder, model, optimizer, device, sharded):
    with preempt.Guard(dir=folder / "run") as guard:
        with Measured(device) as ours:
            guard.resume(model=model, optimizer=optimizer)
        assert guard.steps == 1
        return ours.figures("resume", sum(each.nbytes for each in local_tensors(optimizer.state_dict())))


def torch_load(folder, model, optimizer, device, sharded):
    with Measured(device) as plain:
        state = torch.load(folder / f"plain-{dist.get_rank() * sharded}.pt", device, weights_only=not sharded)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    return plain.figures("torch_load", sum(each.nbytes for each in local_tensors(optimizer.state_dict())))


def on_rank(rank, phase, folder, ranks, sharded, args):
    log.setLevel("WARNING")
    warnings.simplefilter("ignore")
    device, backend = torch.device("cpu"), "gloo"
    if args.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
        backend = "cpu:gloo,cuda:nccl"  # async_save needs both.
    meeting = f"file://{folder}/meeting-{phase.__name__}"
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=ranks)
    figures = phase(folder, *build(args.size, device, sharded), device, sharded)
    (folder / f"{phase.__name__}-{rank}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def measure(root, ranks, sharded, args):
    """For each figure, the median over the rounds of the worst rank's."""
    rounds = []
    for _ in range(args.rounds):
        folder = Path(tempfile.mkdtemp(dir=root))
        for phase in (save, resume, torch_load):
            os.sync()
            for path in filter(Path.is_file, folder.rglob("*")) if phase is not save else ():
                with path.open("rb") as file:  # Both loads read from the page cache.
                    while file.read(1 << 24):
                        pass
            method = "fork" if args.device == "cpu" else "spawn"
            torch.multiprocessing.start_processes(
                on_rank, (phase, folder, ranks, sharded, args), ranks, start_method=method
            )
        found = [json.loads(path.read_text()) for path in folder.glob("*.json")]
        rounds.append({name: max(each.get(name, 0) for each in found) for one in found for name in one})
        shutil.rmtree(folder)
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def show(report, title, got, on_gpu):
    bound = max(0.1, got["largest"] / got["state"])
    for what in ("start", "save", "resume"):
        for where in ("host", "device")[: 1 + on_gpu]:
            share = (extra := got[f"{what}_{where}"]) / got["state"]
            label = f"{title}: {what}, {size_text(int(extra))} more on the {where}"
            report.row(label, f"{share:.3f}", share <= bound, f"at most {bound:.2f}")
    for ours, peer, most in (("save", "raw", 1.2), ("resume", "torch_load", 1.5)):
        ratio = got[f"{ours}_s"] / got[f"{peer}_s"]
        label = f"{title}: {ours} {got[f'{ours}_s']:.2f} s, {peer} {got[f'{peer}_s']:.2f} s"
        report.row(label, f"{ratio:.2f}", ratio <= most, f"at most {most}")
    for peer in ("torch_save", "async_save", "torch_load"):
        seconds, extra = got[f"{peer}_s"], got[f"{peer}_host"]
        label = f"{title}: {peer} {seconds:.2f} s, {size_text(int(extra))} more on the host"
        report.row(label, f"{extra / got['state']:.3f}")


def main():
    options = add_options(parser(__doc__), rounds=3)
    options.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options.add_argument("--ranks", type=int, nargs="+", metavar="N", help="default: 1 and 4, or the GPUs")
    args = options.parse_args()
    most = torch.cuda.device_count() if args.device == "cuda" else 64
    if not most or max(args.ranks or [1]) > most:
        options.error(f"torch sees {most} CUDA devices. Give --device cpu, or fewer --ranks.")
    if args.tiny:
        args.size, args.rounds, args.ranks = TINY_SIZE, 1, [min(most, 2)]
    torch.set_num_threads(1)
    torch.optim.Adam([torch.ones(1)]).step()  # So that no probe pays for its imports, or the guard's.
    __import__("preempt._checkpoint.formats.sharded"), __import__("preempt._training.attempt")
    report = Report(args.tiny)
    with tempfile.TemporaryDirectory(prefix="preempt-benchmark-", dir=args.dir) as root:
        os.environ.update(XDG_STATE_HOME=root, GLOO_SOCKET_IFNAME="lo")
        for ranks in args.ranks or sorted({1, min(most, 4)}):
            for sharded in (False, True):
                title = f"{ranks} {'sharded' if sharded else 'replicated'}"
                show(report, title, measure(root, ranks, sharded, args), args.device == "cuda")
    report.exit()


if __name__ == "__main__":
    main()
