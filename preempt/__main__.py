"""`python -m preempt`."""

import sys

from preempt.cli import main

sys.exit(main())
