"""The size of the state, for the benchmarks that save one: square layers, with their Adam moments."""

import argparse
import re
from pathlib import Path

WIDTH = 1024
TINY_SIZE = 12 << 20  # One layer.


def layers_for(size):
    return max(1, round(size / (3 * 4 * WIDTH * WIDTH)))


def parse_size(text):
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([MG])iB", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 100MiB or 1GiB")
    return int(float(match[1]) * {"M": 1 << 20, "G": 1 << 30}[match[2]])


def add_options(options, rounds=5):
    options.add_argument("--size", type=parse_size, default="1GiB", help="of the state (default: 1GiB)")
    options.add_argument(
        "--rounds", type=int, default=rounds, choices=range(1, 100), metavar="N", help=f"default: {rounds}"
    )
    options.add_argument("--dir", type=Path, help="on the disk to measure (default: the temporary folder)")
    return options
