"""Lets `python -m preempt` do the same as the command `preempt`."""

import sys

from preempt._tools.cli import main

sys.exit(main())
