"""Write the weights in a checkpoint to a safetensors file.

The checkpoint is verified first. Sharded weights are joined into whole tensors,
and that needs no process group and no GPU.

The keys are those that the model has without DDP and torch.compile. Tied
weights are written under each of their names. An existing file is never
overwritten.

exit codes: 0 written, 2 bad input, a damaged checkpoint or a failed write
"""

from __future__ import annotations

import argparse
from pathlib import Path

from preempt._base.log import size_text
from preempt.errors import PreemptError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a folder such as run/step-300")
    parser.add_argument("out", type=Path, metavar="OUT.safetensors", help="the file to write")
    parser.add_argument("--name", help="the object's name in guard.resume() (default: the model)")
    parser.add_argument(
        "--rank",
        type=int,
        default=0,
        help="the rank to read, if the ranks saved different state (default: 0)",
    )


def run(args: argparse.Namespace) -> int:
    if args.out.suffix != ".safetensors":
        raise PreemptError(
            f"{args.out} does not end in .safetensors, but export writes only that format. Choose a name "
            "with that ending."
        )
    # This import loads torch, which takes seconds. At the top of the file it would slow `--help` down.
    from preempt._checkpoint.load.export import export

    try:
        count = export(args.checkpoint, args.out, args.name, args.rank)
    except OSError as error:
        raise PreemptError(f"could not export {args.checkpoint} to {args.out}: {error}") from error
    print(f"wrote {count} tensors ({size_text(args.out.stat().st_size)}) to {args.out}")
    return 0
