"""The script behind `calling` and `Sandbox.call`."""

import sys

from tests.support.processes import unpack

if __name__ == "__main__":
    function, args = unpack(sys.argv.pop())
    function(*args)
