"""`python -m preempt`."""

import sys

from preempt._tools.cli import main

sys.exit(main())
