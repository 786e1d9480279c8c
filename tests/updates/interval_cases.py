"""`every=auto`, on a clock of the test's own."""

import itertools
import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from unittest import mock

import numpy as np

from grace_dl.updates import interval
from grace_dl.updates.transfer import Transfer
from updates.harness import Cases, Run, assert_close, assert_identical, mean, noise

cases = Cases()
SPEC = "topk:0.1,every=auto,outer_lr=1"


class Clock:
    """The last rank's steps take a second, and the others wait for it. A round's payloads then take `link` seconds."""

    def __init__(self, site, link):
        self.now, self.link, self._step = 0.0, link, (site.rank + 1) / site.size
        self._log = BufferingHandler(100)

    @contextmanager
    def running(self):
        wait, logger = Transfer.wait, logging.getLogger("grace_dl.auto")

        def timed_wait(transfer):
            self.now += 0 if transfer.has_arrived else 1 - self._step + self.link
            wait(transfer)

        with mock.patch.object(Transfer, "wait", timed_wait), mock.patch.object(logger, "handlers", [self._log]):
            with mock.patch.object(interval, "perf_counter", lambda: self.now):
                yield self

    @property
    def messages(self):
        return [record.getMessage() for record in self._log.buffer]

    def train(self, run, steps=1):
        for _ in range(steps):
            self.now += self._step
            run.train()
        return run

    def choose(self, run):
        while run.grace.choice is None:
            assert self.train(run).steps < 60
        return run.grace.choice


def smallest_interval(link, overlap):
    for every in itertools.count(1):
        waiting = max(link - every, 0) if overlap else link
        if waiting / (every + waiting) < 0.05:
            return every


@cases.on(each=[(0.2, False), (3.3, True)])
@cases.on("ddp", each=[(0.01, False), (0.06, False), (1.04, True), (1.1, True)])
def all_ranks_take_the_smallest_interval_at_which_they_hardly_wait(site, link, overlap):
    every, rounds = smallest_interval(link, overlap), []
    with Clock(site, link).running() as clock:
        run = Run(site, f"{SPEC},overlap={overlap}")
        choice = clock.choose(run)
        for _ in range(3 * every):
            sent = run.grace.stats()["sent_bytes"]
            rounds += [run.steps] if clock.train(run).grace.stats()["sent_bytes"] > sent else []
    choices, messages = zip(*site.gather((tuple(choice), clock.messages)))
    assert set(choices) == {(f"every={every}", choice.reason, run.steps - 3 * every)}
    assert np.diff(rounds).tolist() == [every] * 2
    assert messages == ([f"grace_dl: every=auto chose every={every}. {choice.reason}"], [], [])
    moves = [mean([noise(step, rank) for rank in range(site.size)]) for step in range(run.steps)]
    assert_close(
        run.settled(), {name: start - sum(each[name] for each in moves) for name, start in noise("start").items()}
    )


@cases.on("ddp")
def a_slow_start_and_a_stray_delay_do_not_count(site):
    with Clock(site, 0.2).running() as clock:
        run = Run(site, SPEC)
        for clock.link in (500.0, 50.0, 0.2, 0.2, 80.0, 0.2):
            clock.train(run)
        assert clock.choose(run).spec == "every=4"


@cases.on("ddp", "horovod", each=[False, True])
def a_checkpoint_keeps_the_choice_until_it_is_asked_to_choose_again(site, overlap):
    spec = f"{SPEC},overlap={overlap}"
    with Clock(site, 3.3 if overlap else 0.2).running() as clock:
        run = Run(site, spec)
        choice, file = clock.choose(run), clock.train(run, 5).save()
        clock.link, resumed = 0.01, Run(site, spec).load(file)
        assert resumed.grace.choice == choice and choice.spec == "every=4"
        assert_identical(clock.train(resumed, 6).weights(), clock.train(run, 6).weights())
        assert resumed.grace.choice == choice
        resumed.grace.choose_again()
        assert clock.choose(resumed).spec == "every=1"
    assert site.rank or "keeps its checkpoint's every=4" in clock.messages[1]


@cases.on("ddp")
def a_checkpoint_from_before_the_choice_resumes_and_chooses(site):
    with Clock(site, 0.2).running() as clock:
        resumed = Run(site, SPEC).load(clock.train(Run(site, SPEC), 4).save())
        assert resumed.grace.choice is None and clock.choose(resumed).spec == "every=4"
