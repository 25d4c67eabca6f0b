"""`as_release.py SOURCE SCRIPT ARGS...` runs a script with the `preempt` in SOURCE, on a host called n1."""

import os
import runpy
import socket
import sys

if __name__ == "__main__":
    source, *sys.argv = sys.argv[1:]
    sys.path.insert(0, source)
    socket.gethostname = lambda: "n1"
    os.environ.setdefault("SLURMD_NODENAME", "n1")

    import preempt

    assert preempt.__path__ == [os.path.join(source, "preempt")], preempt.__path__
    runpy.run_path(sys.argv[0], run_name="__main__")
