"""A command on a real pseudo-terminal, where Ctrl-C is a key press."""

import contextlib
import os
import pty
import subprocess
import threading

from tests.support.processes import Process, clean_env


class Terminal(Process):
    def __init__(self, sandbox, *command, env=None):
        self._keys, device = pty.openpty()
        child = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=device,
            stdout=device,
            stderr=device,
            cwd=sandbox.folder,
            env=clean_env(**env or {}),
        )
        os.close(device)
        super().__init__(sandbox.folder / "logs" / f"terminal-{child.pid}.log", child.pid, child.poll)
        self._reader = threading.Thread(target=self._copy, daemon=True)
        self._reader.start()

    def _copy(self):
        with self.log.open("wb", buffering=0) as log, contextlib.suppress(OSError):
            while data := os.read(self._keys, 65536):
                log.write(data)

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def press_ctrl_c(self):
        self.type("\x03")

    def wait(self, timeout=90):
        code = super().wait(timeout)
        self._reader.join(10)
        return code
