"""What all commands share: help, and output that suits a terminal or a pipe."""

import argparse
import importlib

import pytest

from preempt._tools.cli import _COMMANDS, main
from tests.support.terminal import Terminal
from tests.tools.conftest import HERE


@pytest.mark.parametrize("name", _COMMANDS)
def test_the_help_explains_every_option_and_the_exit_codes(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit) as ended:
        main([name, "--help"])
    shown = capsys.readouterr().out
    assert ended.value.code == 0 and "exit code" in shown.lower()
    assert max(map(len, shown.splitlines())) <= 80
    importlib.import_module(f"preempt._tools.cli.{name}").configure(parser := argparse.ArgumentParser())
    assert [action.dest for action in parser._actions if not action.help] == []


@pytest.mark.parametrize(
    ("words", "text"), [(["status", HERE / "format1"], "kept work"), (["doctor"], "scancel")]
)
def test_a_terminal_gets_styles_and_a_pipe_does_not(cli, sandbox, words, text):
    terminal = Terminal(sandbox, "preempt", *words, env={"TERM": "xterm-256color"})
    assert terminal.wait() == 0, terminal.output
    assert text in terminal.output and "\x1b[" in terminal.output
    piped = cli.run(*words)
    assert text in piped and "\x1b" not in piped
