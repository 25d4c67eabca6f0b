"""The loops that people write, stopped at every safe point."""

from itertools import cycle, islice

import pytest
import torch
from torch.utils.data import DataLoader

from preempt.errors import ConfigError, PreemptError
from tests.data.harness import Attempt, Noisy, assert_exact, noise


def shuffled(size=6, **options):
    return DataLoader(Noisy(size), batch_size=2, shuffle=True, **options)


def train(run, batches):
    for batch in batches:
        run.note(batch)
        run.step()


def epochs_with_validation(run, n=3):
    shared = torch.Generator().manual_seed(1)
    loader, validation = shuffled(generator=shared), shuffled(generator=shared)
    run.resume()
    noise()
    for epoch in run.epochs(n):
        noise()
        train(run, run.batches(loader))
        run.save()
        run.note(epoch, list(validation))


def reseeding_each_epoch(run):
    loader = shuffled(generator=torch.Generator())
    for epoch in run.epochs(3):
        loader.generator.manual_seed(epoch)
        train(run, run.batches(loader))


def a_new_loader_each_epoch(run):
    shared = torch.Generator().manual_seed(1)
    for _ in run.epochs(3):
        train(run, run.batches(shuffled(generator=shared)))


def accumulation(run):
    loader = shuffled(10)
    for _ in run.epochs(2):
        batches = run.batches(loader)
        for index, batch in batches.enumerate():
            run.note(index, batch)
            if index % 2 or index + 1 == len(batches):
                run.step()


def accumulation_with_a_rest(run, limit=None, last=None):
    weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    run.objects.append(optimizer := torch.optim.SGD([weight]))
    loader = shuffled(10)
    run.resume()
    optimizer.zero_grad()
    for _ in run.epochs(3):
        for index, batch in run.batches(loader).enumerate():
            if index == limit:
                break
            (weight * batch.sum()).backward()
            if index % 2:
                run.note(weight.grad)
                optimizer.zero_grad()
                run.step()
            if index == last:
                break
        run.save()


def accumulation_with_a_break_below_the_rest(run):
    accumulation_with_a_rest(run, last=2)


def accumulation_with_a_rest_before_a_break(run):
    accumulation_with_a_rest(run, limit=3)


def a_random_split_after_resume(run):
    run.resume()
    part, _ = torch.utils.data.random_split(Noisy(9), [4, 5])
    for _ in run.epochs(2):
        train(run, run.batches(DataLoader(part, batch_size=2)))


def a_random_choice_at_the_top_of_each_epoch(run):
    for _ in run.epochs(3):
        scale = noise()
        train(run, ((scale, batch) for batch in run.batches(torch.randperm(6).split(2))))
        run.save()
        run.note(scale)


def loaders_in_sequence(run):
    first, second = shuffled(generator=torch.Generator().manual_seed(1)), shuffled(4)
    for _ in run.epochs(2):
        train(run, run.batches(first, name="first"))
        train(run, run.batches(second, name="second"))
        run.save()
        run.note()


def one_loader_twice_an_epoch(run):
    loader = shuffled(4)
    for _ in run.epochs(2):
        for _ in range(2):
            train(run, run.batches(loader))


def zipped(run, sizes=(6, 8)):
    first, second = map(shuffled, sizes)
    for _ in run.epochs(2):
        train(run, zip(run.batches(first), run.batches(second, name="second"), strict=False))
        run.save()
        run.note()


def zipped_with_the_shorter_last(run):
    zipped(run, (8, 6))


def a_side_loader_that_restarts(run):
    main, side = shuffled(10), shuffled(4)
    for _ in run.epochs(2):
        held = iter(run.batches(side, name="side"))
        for batch in run.batches(main):
            if (extra := next(held, None)) is None:
                held = iter(run.batches(side, name="side"))
                extra = next(held)
            run.note(batch, extra)
            run.step()
        run.save()
        run.note()


def a_side_loader_held_across_epochs(run):
    main = shuffled()
    held = iter(run.batches(shuffled(4), name="side", until_step=99))
    for _ in run.epochs(3):
        noise()
        train(run, ((batch, next(held)) for batch in run.batches(main)))
        run.save()
        run.note()


def breaking_out_of_each_pass(run):
    loader = shuffled(10)
    for _ in run.epochs(3):
        for index, batch in run.batches(loader).enumerate():
            if index == 2:
                break
            run.note(batch)
            run.step()
        run.save()
        run.note()


def early_stopping_and_a_second_phase(run):
    loader = shuffled(4)
    for epoch in run.epochs(9):
        train(run, run.batches(loader))
        if epoch == 1:
            break
    for epoch in run.epochs(2):
        train(run, ((epoch, batch) for batch in run.batches(loader)))


def a_warm_up_before_the_epochs(run):
    loader = shuffled(4)
    train(run, run.batches(shuffled(4), name="warm-up"))
    for _ in run.epochs(2):
        train(run, run.batches(loader))


def a_look_at_one_batch_first(run):
    loader = shuffled(generator=torch.Generator().manual_seed(1))
    next(iter(run.batches(loader)))
    for _ in run.epochs(2):
        iter(run.batches(loader))
        train(run, run.batches(loader))


def one_step_an_epoch(run):
    loader = shuffled()
    for _ in run.epochs(3):
        run.note(list(run.batches(loader)))
        run.step()


def full_batch(run):
    for epoch in run.epochs(3):
        run.note(epoch)
        run.step()


def until_step(run, n=8):
    loader = shuffled()
    run.resume()
    noise()
    train(run, run.batches(loader, until_step=n))


def until_step_in_stages(run):
    loader = shuffled()
    for target in (2, 4, 6, 8):
        train(run, run.batches(loader, until_step=target))
        run.save()
        noise()


def rounds(run, n=9):
    loader = shuffled()
    run.resume()
    while run.steps < n:
        train(run, run.batches(loader))
        if run.steps < 9:
            run.save()
        noise()


def rounds_of_two_loaders(run, n=10):
    first, second = shuffled(), shuffled(4)
    run.resume()
    while run.steps < n:
        train(run, run.batches(first))
        train(run, run.batches(second, name="second"))


def rounds_with_a_break(run, n=8):
    loader = shuffled()
    run.resume()
    while run.steps < n:
        for batch in run.batches(loader):
            run.note(batch)
            run.step()
            if run.steps >= n:
                break


def a_held_iterator(run, n=8):
    loader = shuffled()
    held = iter(run.batches(loader))
    while run.steps < n:
        run.note()
        if (batch := next(held, None)) is None:
            held = iter(run.batches(loader))
            batch = next(held)
        run.note(batch)
        run.step()


def no_loader(run):
    run.resume()
    while run.steps < 3:
        run.note()
        run.step()


def counts_that_follow_the_steps(run):
    run.resume()
    left = 5 - run.steps
    train(run, islice(run.batches(shuffled(), until_step=99), left))


def a_range_that_follows_the_steps(run):
    run.resume()
    train(run, zip(range(run.steps, 5), run.batches(shuffled(), until_step=99), strict=False))


def a_range_that_is_left_by_the_steps(run):
    loader = shuffled()
    run.resume()
    for _ in range(99):
        if run.steps >= 6:
            break
        train(run, run.batches(loader))


def slices_that_cut_no_training(run, limit=None):
    loader = shuffled(4)
    list(islice(run.batches(loader), 1))
    for _ in run.epochs(1):
        train(run, islice(run.batches(loader), limit))
        train(run, (batch for _, batch, _ in zip(range(2), run.batches(loader), cycle([0]), strict=False)))


LOOPS = [
    epochs_with_validation,
    reseeding_each_epoch,
    a_new_loader_each_epoch,
    accumulation,
    accumulation_with_a_rest,
    accumulation_with_a_rest_before_a_break,
    accumulation_with_a_break_below_the_rest,
    a_random_split_after_resume,
    a_random_choice_at_the_top_of_each_epoch,
    loaders_in_sequence,
    one_loader_twice_an_epoch,
    zipped,
    zipped_with_the_shorter_last,
    a_side_loader_that_restarts,
    a_side_loader_held_across_epochs,
    breaking_out_of_each_pass,
    early_stopping_and_a_second_phase,
    a_warm_up_before_the_epochs,
    a_look_at_one_batch_first,
    one_step_an_epoch,
    full_batch,
    until_step,
    until_step_in_stages,
    rounds,
    rounds_of_two_loaders,
    rounds_with_a_break,
    a_held_iterator,
    no_loader,
    counts_that_follow_the_steps,
    a_range_that_follows_the_steps,
    a_range_that_is_left_by_the_steps,
    slices_that_cut_no_training,
]


@pytest.mark.parametrize("script", LOOPS)
@pytest.mark.soak_cases(keep_one_in=3)
def test_a_loop_resumes_exactly_from_every_safe_point(script, caplog):
    assert_exact(script)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("script", "short", "long"),
    [
        (epochs_with_validation, 2, 4),
        (until_step, 4, 8),
        (until_step, 3, 8),
        (rounds, 6, 12),
        (rounds_of_two_loaders, 10, 20),
        (rounds_with_a_break, 4, 8),
        (a_held_iterator, 4, 8),
    ],
)
def test_a_longer_job_goes_on_from_the_final_save(script, short, long):
    first = Attempt().run(
        lambda run: (
            script(run, short),
            script in (epochs_with_validation, until_step, rounds_with_a_break) and noise(),
        )
    )
    second = Attempt(first.final).run(lambda run: script(run, long))
    assert second.trace == Attempt().run(lambda run: script(run, long)).trace


def test_the_samples_and_draws_are_those_of_the_bare_loaders():
    def script(run, wrap):
        first, second = shuffled(), shuffled(8)
        for _ in range(2):
            train(run, zip(wrap(first), wrap(second, name="second"), strict=False))

    bare = Attempt().run(lambda run: script(run, lambda loader, name=None: loader))
    assert Attempt().run(lambda run: script(run, run.batches)).trace == bare.trace


def test_a_break_after_should_stop_gives_up_nothing():
    def script(run, stop=None):
        loader = shuffled()
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                run.note(batch)
                run.step()
                if run.steps == stop:
                    run.progress.freeze()
                    break
            if run.steps == stop:
                break

    stopped = Attempt().run(lambda run: script(run, 2))
    assert Attempt(stopped.final).run(script).trace == Attempt().run(script).trace


def test_steps_outside_batches_are_reported_as_inexact(caplog):
    def script(run):
        for _ in run.epochs(2):
            train(run, shuffled())

    Attempt(Attempt(stop_at=6).run(script).checkpoints[0]).run(script)
    (message,) = caplog.messages
    assert "epoch 1 starts again, so 2 of its steps are repeated" in message


def test_nothing_starts_until_iteration_does():
    def script(run):
        run.saved = (5, [], run.progress.state_dict())
        batches, _ = run.batches(shuffled()), run.epochs(2)
        assert (len(batches), run.steps) == (3, 0)
        iter(batches)
        assert run.steps == 5

    Attempt().run(script)


def test_a_finished_run_is_empty_and_does_not_spin():
    run = Attempt()
    run.finished = True
    assert run.run(lambda run: (epochs_with_validation(run), until_step_in_stages(run))).steps == 0
    run = Attempt()
    run.finished = True
    with pytest.raises(PreemptError, match="would never end"):
        run.run(rounds)


def test_on_batch_sees_each_batch_that_is_handed_out():
    def script(run):
        run.on_batch = lambda name, batch: seen.append((name, batch))
        train(run, run.batches([5, 6, 7], name="numbers"))

    seen = []
    Attempt(Attempt(stop_at=2).run(script).checkpoints[0]).run(script)
    assert seen == [("numbers", 5), ("numbers", 6), ("numbers", 7)]


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (lambda run: run.epochs(2.5), ConfigError, "not 2.5"),
        (lambda run: run.batches([1], until_step=-1), ConfigError, "not -1"),
        (lambda run: run.batches(None), ConfigError, "from None"),
        (lambda run: run.batches([1], name=3), ConfigError, "name=3"),
        (lambda run: train(run, run.batches([], until_step=1)), PreemptError, "gave no batch"),
        (lambda run: train(run, run.batches(iter([1]), until_step=2)), PreemptError, "iterated again"),
        (lambda run: next(zip(run.batches([1]), run.batches([2]), strict=True)), PreemptError, "own name"),
    ],
)
def test_what_cannot_work_is_refused(script, error, message):
    with pytest.raises(error, match=message):
        Attempt().run(script)
