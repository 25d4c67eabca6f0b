"""The helper through which we change other people's objects."""

import functools
import gc
import itertools
import types

import pytest

from preempt._base.patches import SharedPatches, original_of, replaced, wrapped


def greeters():
    """A class, a class that inherits the method, an instance and a module, each with a way to call it."""

    class Base:
        def greet(self):
            return "hello"

    class Derived(Base):
        pass

    instance, module = Base(), types.ModuleType("greetings")
    module.greet = lambda: "hello"
    return {
        "class": (Base, lambda: Base().greet()),
        "subclass": (Derived, lambda: Derived().greet()),
        "instance": (instance, lambda: instance.greet()),
        "module": (module, lambda: module.greet()),
    }


def adding(letter):
    return lambda original, *args: original(*args) + letter


@pytest.mark.parametrize("kind", greeters())
def test_wrappers_are_undone_in_any_order_and_leave_nothing(kind):
    owner, call = greeters()[kind]
    before = dict(vars(owner))
    for order in itertools.permutations("abc"):
        patches = {letter: wrapped(owner, "greet", adding(letter)) for letter in "abc"}
        for letter in order:
            assert call() == "hello" + "".join(patches)
            patches.pop(letter).close()
        assert dict(vars(owner)) == before


def test_another_librarys_wrapper_survives_the_end_of_ours():
    module, call = greeters()["module"]
    with wrapped(module, "greet", adding(" from us")):
        ours = module.greet
        module.greet = functools.wraps(ours)(lambda: ours() + " from them")
        assert call() == "hello from us from them"
        assert original_of(module.greet)() == "hello"
    assert call() == "hello from them"


def test_a_replaced_attribute_comes_back_also_after_an_error():
    owner = types.SimpleNamespace(kept=1)
    with pytest.raises(KeyError), replaced(owner, "kept", 2), replaced(owner, "new", 3):
        assert vars(owner) == {"kept": 2, "new": 3}
        raise KeyError
    assert vars(owner) == {"kept": 1}


def test_shared_patches_last_until_their_last_holder_has_gone():
    kind, call = greeters()["class"]
    shared = SharedPatches(lambda undo: undo.enter_context(wrapped(kind, "greet", adding("!"))))
    holder = kind()
    shared.hold(holder)
    with shared.hold():
        assert call() == "hello!"
    assert call() == "hello!"
    del holder
    gc.collect()
    assert call() == "hello"
    with shared.hold():
        assert call() == "hello!"
