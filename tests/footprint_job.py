"""Prints what the statements in its arguments have changed in this process, as JSON. It imports no preempt.

The first argument imports the libraries to watch. A result is printed after each of the others.
"""

import atexit
import ctypes
import gc
import json
import logging
import os
import signal
import sys
import threading
import types
import warnings


def members():
    """The functions and classes in all modules so far, and the functions in those classes."""
    found = {}
    for module_name, module in MODULES.items():
        for name, value in list(vars(module).items()):
            if type(value) in (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type):
                found[f"{module_name}.{name}"] = value
            if issubclass(type(value), type):
                for attribute, member in list(vars(value).items()):
                    if type(member) is types.FunctionType:
                        found[f"{module_name}.{name}.{attribute}"] = member
    return found


def process():
    native_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return {
        "handlers": [(signal.getsignal(each), native_handler(each)) for each in signal.valid_signals()],
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "import hooks": [*sys.meta_path, *sys.path_hooks],
        "path": list(sys.path),
        "tracing": (sys.gettrace(), sys.getprofile(), sys.excepthook),
        "threads": threading.enumerate(),
        "environment": dict(os.environ),
        "descriptors": os.listdir("/proc/self/fd"),
        "exit hooks": atexit._ncallbacks(),
        "logging": list(logging.getLogger().handlers),
        "warnings": list(warnings.filters),
    }


def footprint():
    now = members() | process()
    return sorted(name for name, value in BEFORE.items() if now.get(name) != value)


scope = {}
exec(sys.argv[1], scope)
MODULES = {name: module for name, module in sys.modules.items() if type(module) is types.ModuleType}
BEFORE = members() | process()
for statements in sys.argv[2:]:
    exec(statements, scope)
    gc.collect()
    print("changed:", json.dumps(footprint()))
