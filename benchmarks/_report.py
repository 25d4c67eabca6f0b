"""Prints a benchmark's rows, and turns a missed target into the exit code."""

import sys


class Report:
    def __init__(self):
        self._missed = False

    def row(self, what, value, met=None, target=""):
        self._missed |= met is False
        verdict = "" if met is None else f"{'ok' if met else 'MISSED'} ({target})"
        print(f"{what:<52}{value:>14}  {verdict}".rstrip(), flush=True)

    def exit(self):
        sys.exit(int(self._missed))
