"""`machine.py KIND COMMAND ...` runs the command as on a machine that forbids some system calls.

It uses a seccomp filter, as Docker does, which needs no privileges.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}.get(platform.machine())
LANDLOCK_CREATE_RULESET, ONLY_A_MOUNT_NAMESPACE = 444, 0x20000
FORBIDDEN = {
    "as-it-is": [],
    "unprivileged": [(UNSHARE, ONLY_A_MOUNT_NAMESPACE)],
    "no-namespaces": [(UNSHARE, None)],
    "no-protection": [(UNSHARE, None), (LANDLOCK_CREATE_RULESET, None)],
}
"""For each kind of machine: the number of a call, and the first argument with which it fails, or any."""
LOAD, SKIP_UNLESS_EQUAL, RETURN = 0x20, 0x15, 0x06
NUMBER, FIRST_ARGUMENT, FAIL, ALLOW = 0, 16, 0x50000 | errno.EPERM, 0x7FFF0000


def forbid(calls):
    steps = []
    for number, argument in calls:
        check = (
            [] if argument is None else [(LOAD, 0, 0, FIRST_ARGUMENT), (SKIP_UNLESS_EQUAL, 0, 1, argument)]
        )
        steps += [(LOAD, 0, 0, NUMBER), (SKIP_UNLESS_EQUAL, 0, len(check) + 1, number), *check]
        steps.append((RETURN, 0, 0, FAIL))
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, set_no_new_privileges, set_seccomp, as_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(set_no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, as_filter, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


if __name__ == "__main__":
    forbid(FORBIDDEN[sys.argv[1]])
    os.execvp(sys.argv[2], sys.argv[2:])
