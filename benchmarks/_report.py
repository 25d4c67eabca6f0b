"""What the benchmarks share: the `--tiny` flag, and rows whose missed targets become the exit code."""

import argparse
import sys


def parser(description):
    found = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    found.add_argument(
        "--tiny", action="store_true", help="only show that it runs: a size too small to hold it to a target"
    )
    return found


class Report:
    def __init__(self, tiny=False):
        self._tiny, self._missed = tiny, False

    def row(self, what, value, met=None, target=""):
        self._missed |= met is False
        verdict = "" if met is None else f"{'ok' if met else 'MISSED'} ({target})"
        print(f"{what:<64}{value:>14}  {verdict}".rstrip(), flush=True)

    def exit(self):
        sys.exit(int(self._missed and not self._tiny))
