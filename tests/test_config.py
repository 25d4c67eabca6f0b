import dataclasses
import json
import pickle
import signal
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from preempt import Config, Guard, PreemptError
from preempt._base import launch_context
from preempt.config import ATTACHED_ENV


def test_the_defaults():
    assert dataclasses.asdict(Config()) == {
        "signal": "USR2",
        "mode": "managed",
        "dir": None,
        "name": None,
        "lead_s": 120,
        "requeue": True,
        "max_requeues": 1000,
        "save_every_s": 1800,
        "save_every_steps": None,
        "keep": 2,
        "sync": "notify",
        "peer_timeout_s": 60,
        "hang_timeout_s": None,
        "exact": True,
        "abandon_unfinished": False,
        "on_change": "refuse",
        "save_overhead": 0.01,
        "keep_every_steps": None,
        "avoid_failed_nodes": True,
        "chain": False,
        "track": "all",
        "ignore": "",
        "split_frozen": True,
    }


@pytest.mark.parametrize("spelling", ["USR1", "SIGUSR1", "usr1", " sigusr1 ", 10, "10", signal.SIGUSR1])
def test_a_signal_has_many_spellings(spelling):
    assert Config(signal=spelling).signal == "USR1"


def test_the_first_source_wins(monkeypatch):
    for name in ("KEEP", "LEAD_S", "MAX_REQUEUES", "PEER_TIMEOUT_S"):
        monkeypatch.setenv(f"PREEMPT_{name}", "4")
    monkeypatch.setenv(ATTACHED_ENV, json.dumps({"keep": 3, "lead_s": 3, "max_requeues": 3}))
    monkeypatch.setenv(launch_context.ENV, json.dumps({"overrides": {"keep": 1}}))
    for given in (
        {"keep": 2, "lead_s": 2},
        OmegaConf.create({"keep": 2, "lead_s": 2, "max_requeues": None, "peer_timeout_s": "???"}),
    ):
        config = Config(given)
        assert (config.keep, config.lead_s, config.max_requeues, config.peer_timeout_s) == (1, 2, 3, 4)


def test_a_config_carries_only_what_was_given(monkeypatch):
    first = pickle.loads(pickle.dumps(Config(keep=5)))
    monkeypatch.setenv("PREEMPT_SYNC", "broadcast")
    assert Config(first, lead_s=9) == Config(keep=5, lead_s=9, sync="broadcast")
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.keep = 1


def test_text_from_the_environment(monkeypatch):
    for name, text in {
        "REQUEUE": "No",
        "SAVE_EVERY_S": "off",
        "SAVE_EVERY_STEPS": "1e3",
        "DIR": "~/a b",
        "NAME": "",
    }.items():
        monkeypatch.setenv(f"PREEMPT_{name}", text)
    config = Config()
    assert (config.requeue, config.save_every_s, config.save_every_steps, config.name) == (
        False,
        None,
        1000,
        None,
    )
    assert config.dir == Path.home() / "a b"


def test_none_turns_periodic_saves_off():
    assert Config(save_every_s=None).save_every_s is None


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"sginal": "USR1"}, "'sginal' is not an option. Did you mean signal?"),
        (
            {"signal": "KILL"},
            "signal='KILL' cannot be caught, so the job would get no warning. Use USR2 or USR1.",
        ),
        ({"signal": 19}, "cannot be caught"),
        ({"signal": "URS2"}, "Did you mean USR2?"),
        ({"mode": "hands-off"}, "Did you mean hands_off?"),
        ({"sync": "x"}, "Choose from notify, broadcast, independent."),
        ({"keep": 0}, "keep=0 is not valid. Use a whole number, 1 or more."),
        ({"keep": True}, "whole number"),
        ({"keep": 1.5}, "whole number"),
        ({"lead_s": "2m"}, "with no unit"),
        ({"lead_s": float("nan")}, "seconds above 0"),
        ({"save_every_steps": 0}, "'off' turns it off"),
        ({"requeue": "maybe"}, "true or false"),
        ({"name": "a/b"}, "single folder name"),
        ({"name": ".."}, "not a folder name"),
        ({"dir": "s3://bucket"}, "is a URL"),
    ],
)
def test_bad_options_fail_at_once(options, told):
    with pytest.raises(PreemptError) as error:
        Guard(**options)
    assert told in str(error.value)


def test_the_environment_is_checked_too(monkeypatch):
    monkeypatch.setenv("PREEMPT_SITE_POLICY", "x")
    with pytest.warns(UserWarning, match="PREEMPT_SITE_POLICY is not an option"):
        Config()
    monkeypatch.delenv("PREEMPT_SITE_POLICY")
    monkeypatch.setenv("PREEMPT_SGINAL", "USR1")
    with pytest.raises(PreemptError, match="Did you mean PREEMPT_SIGNAL"):
        Config()


def test_a_signal_that_contradicts_the_submitted_one(monkeypatch):
    monkeypatch.setenv(ATTACHED_ENV, json.dumps({"signal": "USR1"}))
    assert Config(signal=10).signal == Config().signal == "USR1"
    with pytest.raises(PreemptError, match="signal=USR2 contradicts"):
        Config(signal="USR2")
