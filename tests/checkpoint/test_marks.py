from preempt._checkpoint.markers import Deferred


def test_a_deferred_state_is_saved_once_and_kept_until_it_is_cleared():
    deferred = Deferred()
    deferred.provide({"epoch": 3})
    saved = deferred.state_dict()
    assert (saved, deferred.state_dict()) == ({"epoch": 3}, {})
    deferred.load_state_dict(saved)
    assert deferred.saved == {"epoch": 3}
    deferred.clear()
    assert deferred.saved == {}
