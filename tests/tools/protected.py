"""`protected.py SCRIPT ...` enters the protection of the drill that is under way, and runs the script."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from preempt._tools.drill.instructions import FOLDER_VARIABLE
from preempt._tools.drill.protection import entry

if entry.has_escaped(Path(os.environ[FOLDER_VARIABLE])):
    entry.enter(Path(os.environ[FOLDER_VARIABLE]))
    tempfile.tempdir = None  # The fork server has chosen one before.
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
