import errno
import subprocess

import pytest


def test_it_fails_and_stalls_until_it_is_healed(disk):
    file = disk.path / "a"
    file.write_text("one")
    file.touch()
    disk.fail("EIO", operation="open", times=1)
    with pytest.raises(OSError) as raised:
        file.read_text()
    assert (raised.value.errno, file.read_text()) == (errno.EIO, "one")
    disk.stall()
    with subprocess.Popen(["cat", file], stdout=subprocess.PIPE) as reader:
        with pytest.raises(subprocess.TimeoutExpired):
            reader.wait(0.5)
        disk.heal()
        assert reader.communicate(timeout=30)[0] == b"one"
    assert disk.operations > 0
