"""The setting that `preempt status` names, from a run's record."""

import pytest

import preempt
from preempt._run import history
from preempt._run.advice import best_advice
from preempt._run.attempts import count_kept_steps, summarize_attempt

DEFAULTS = {"hang_timeout_s": None, "save_every_steps": None, "retries_left": 0}
HUNG = {"saved": 990, "outcome": "hung", "hang_s": 600}


def attempt(
    began, first, last, *, saved, outcome, cause=None, cost_s=0, hang_s=0, settings=DEFAULTS, job="7"
):
    """It starts up for ten seconds, and then takes one step a second."""
    ended = began + 10 + last - first + hang_s
    events = [
        {"event": "start", "at": began, "settings": settings, "job": job},
        {"event": "resume", "at": began + 10, "step": first},
        {
            "event": "save",
            "at": began + 10 + saved - first,
            "step": saved,
            "kind": "periodic",
            "cost_s": cost_s,
        },
        {"event": "hang", "at": ended, "seconds": hang_s},
        {"event": "end", "at": ended, "step": last, "outcome": outcome, "cause": cause, "comes_back": True},
    ]
    return events, ended


@pytest.mark.parametrize(
    ("first", "queue_s", "setting", "saves_s"),
    [
        ({"saved": 400, "outcome": "lost"}, 100, "a lower save_every_s", 600),
        ({"saved": 400, "outcome": "late"}, 100, "a higher lead_s", 600),
        ({"saved": 990, "outcome": "hung", "hang_s": 600}, 100, "hang_timeout_s", 600),
        ({"saved": 990, "outcome": "lost"}, 700, "preempt run --retry 3", 700),
        ({"saved": 1000, "outcome": "stopped", "cause": "warning"}, 700, "a longer --time", 710),
        ({"saved": 1000, "outcome": "stopped", "cause": "warning", "job": None}, 700, None, None),
        ({"saved": 1000, "outcome": "stopped", "cost_s": 320}, 0, "a higher save_every_s", 299.8),
        ({"saved": 1000, "outcome": "stopped", "cause": "terminated"}, 700, None, None),  # A preemption.
        ({**HUNG, "settings": DEFAULTS | {"hang_timeout_s": 600}}, 100, "a lower hang_timeout_s", 600),
        ({"saved": 990, "outcome": "lost", "settings": DEFAULTS | {"retries_left": 2}}, 700, None, None),
        ({**HUNG, "settings": {}}, 700, None, None),  # Release 0.2 did not record the settings.
        (
            {"saved": 400, "outcome": "lost", "settings": DEFAULTS | {"save_every_steps": 400}},
            100,
            "a lower save_every_steps",
            600,
        ),
    ],
)
def test_the_setting_that_would_have_saved_most(first, queue_s, setting, saves_s):
    one, ended = attempt(0, 0, 1000, **first)
    two, wall_s = attempt(ended + queue_s, first["saved"], 2000, saved=2000, outcome="finished")
    count_kept_steps(attempts := [summarize_attempt(number, each) for number, each in enumerate((one, two))])
    advice = best_advice(attempts, wall_s)
    assert (advice and advice.setting, advice and round(advice.saves_s, 1)) == (setting, saves_s)


def test_a_job_that_has_used_up_its_retries_is_advised_more():
    one, ended = attempt(0, 0, 10, saved=10, outcome="lost", settings=DEFAULTS | {"retries_left": 1})
    two, ended = attempt(ended + 1, 10, 20, saved=20, outcome="lost")
    three, wall_s = attempt(ended + 700, 20, 30, saved=30, outcome="finished")
    attempts = [summarize_attempt(number, each) for number, each in enumerate((one, two, three))]
    count_kept_steps(attempts)
    advice = best_advice(attempts, wall_s)
    assert (advice.setting, advice.saves_s) == ("a higher --retry", 700)


def test_the_record_has_the_settings_of_a_real_guard(tmp_path):
    with preempt.Guard(dir=tmp_path, hang_timeout_s=90) as guard:
        guard.resume()
    assert history.read(guard.dir).attempts[0].settings == DEFAULTS | {"hang_timeout_s": 90}
