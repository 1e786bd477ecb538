"""The tuner's loop, on scripted timings. Nothing is compiled or run."""

import math
from typing import NamedTuple

import pytest

from egraph_xla.errors import Error
from egraph_xla.tuning import policy
from egraph_xla.tuning.change import Change, Config, Move, with_changes
from egraph_xla.tuning.search import Search
from egraph_xla.tuning.timing import Comparison, Ratio
from egraph_xla.tuning.whole_worker import INPUT, Compiled

SECONDS_A_RACE = 2.0


class Effect(NamedTuple):
    """What a change really does, which the tuner can only find out."""

    gain: float = 1.0
    error: float = 0.0
    megabytes: int = 0
    compile_seconds: float = 0.0
    crashes: bool = False


class Fake:
    """Both the space, in which a graph is its set of changes, and the machine."""

    can_run = can_time = True
    compile_patience = 1.0
    input = Compiled(1.0, 0, 100 << 20)

    def __init__(self):
        self.effects, self.optional, self.loaded = {}, [], {INPUT: Config()}
        self.elapsed, self.spread, self.busy, self.luck, self.raced = 0.0, 1.005, False, 1.0, []

    def change(self, name, gain=1.0, *, share=0.5, prior=policy.PRIOR_IF_MEASURED, fields=(), **effect):
        self.effects[change := Change(name, 0, None, prior, share, **dict(fields))] = Effect(gain, **effect)
        self.optional += [change] * (prior <= policy.EVEN_CHANCE)
        return change

    def tune(self, budget=0):
        favoured = Config(self.effects).difference(self.optional)
        self.best = Search(self, self, budget, {"candidates": []}).run(favoured)
        return {change.name for change in self.best.config}

    def graph(self, config):
        return config

    def stake(self, changes):
        return sum(change.share for change in changes)

    def moves(self, best):
        for own in self.optional:
            yield Move(own.name, own.prior * own.share, lambda config, own=own: with_changes(config, [own]))

    def seconds_left(self, seconds):
        return seconds - self.elapsed - SECONDS_A_RACE

    def _total(self, name, field):
        return sum(getattr(self.effects[change], field) for change in self.loaded[name])

    def compile(self, name, graph, seconds):
        self.loaded[name], self.elapsed = graph, self.elapsed + SECONDS_A_RACE
        self.raced.append(name)
        if self._total(name, "crashes"):
            raise Error("crash")
        return Compiled(1 + self._total(name, "compile_seconds"), 0, 100 + self._total(name, "megabytes") << 20)

    def difference(self, name):
        return self._total(name, "error")

    def hidden_difference(self, change):
        return 0

    def compare(self, rival, name, rule):
        old, new = (math.prod(self.effects[change].gain for change in self.loaded[own]) for own in (rival, name))
        speedup = new / old * (1 if rival == INPUT else self.luck)
        return Comparison(Ratio(speedup, speedup / self.spread, speedup * self.spread), 1e-3, self.busy)

    def discard(self, name):
        if name != INPUT:
            del self.loaded[name]


@pytest.fixture
def fake():
    return Fake()


def test_changes_that_win_together_need_one_race(fake):
    for name in "abc":
        fake.change(name, 1.2)
    assert (fake.tune(), len(fake.raced), fake.best.speedup) == ({*"abc"}, 1, pytest.approx(1.2**3))


@pytest.mark.parametrize("place", range(6))
@pytest.mark.parametrize(
    ("effect", "verdict"),
    [
        ({"gain": 2, "error": 0.1}, "other results"),
        ({"gain": 0.1}, "measured slower"),
        ({"gain": 2, "megabytes": 900}, "refused for memory"),
        ({"gain": 2, "compile_seconds": 9}, "refused for compile time"),
        ({"gain": 2, "crashes": True}, "not timed"),
    ],
)
def test_one_bad_change_takes_the_blame_alone(fake, place, effect, verdict):
    changes = [fake.change(str(at), **effect if at == place else {"gain": 1.2}) for at in range(6)]
    assert fake.tune(budget=60) == {str(at) for at in range(6) if at != place}
    assert changes[place].refusal.verdict == verdict


def test_a_change_is_not_blamed_for_wrong_values_when_time_runs_out(fake):
    good, bad = fake.change("good", 2), fake.change("bad", 2, error=1)
    fake.elapsed = policy.AT_LENGTH
    assert (fake.tune(), good.refusal.verdict, bad.refusal.verdict) == (set(), "not timed", "not timed")


def test_the_likeliest_cause_is_set_apart_first(fake):
    for at in range(30):
        fake.change(str(at), 1.01, share=0.02)
    fake.change("risky", 0.5, prior=0.55)
    assert (len(fake.tune()), len(fake.raced)) == (30, 2)


def test_moves_go_by_value_and_a_small_one_only_while_it_is_early(fake):
    for name, share in {"small": 0.1, "tiny": 0.01, **{f"large {at}": 0.4 + at / 10 for at in range(4)}}.items():
        fake.change(name, 1.5, share=share, prior=0.5)
    assert fake.tune() == {f"large {at}" for at in range(4)}
    assert fake.raced[1:] == [f"large {at}" for at in (3, 2, 1, 0)]


def test_a_budget_is_only_a_later_deadline(fake):
    fake.change("tiny", 1.03, share=0.01, prior=0.5)
    assert (fake.tune(), fake.tune(budget=60)) == (set(), {"tiny"})


def test_a_move_displaces_what_conflicts(fake):
    rival, other = fake.change("rival", 1.5), fake.change("other", 1.1)
    fake.change("move", 3, prior=0.5, fields={"conflicts": Config([rival])})
    assert fake.tune() == {"other", "move"}
    assert (rival.refusal.verdict, other.refusal) == ("measured slower", None)


@pytest.mark.parametrize(("gain", "is_kept"), [(2.0, False), (3.0, True)])
def test_only_a_large_gain_earns_more_memory(fake, gain, is_kept):
    fake.change("a", gain, megabytes=90)
    assert bool(fake.tune()) == is_kept


@pytest.mark.parametrize(("is_plain", "gain", "is_kept"), [(True, 1.0, True), (True, 0.9, False), (False, 1.01, False)])
def test_a_tie_keeps_only_plain_changes(fake, is_plain, gain, is_kept):
    fake.change("a", gain, fields={"is_plain": is_plain})
    assert bool(fake.tune()) == is_kept


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_busy_machine_leaves_no_room_for_doubt(fake, is_busy):
    fake.change("a", 1.1)
    fake.spread, fake.busy = 1.2, is_busy
    assert bool(fake.tune()) != is_busy


def test_a_lucky_winner_is_timed_against_the_input_again(fake):
    fake.change("lucky", 1.0, prior=0.5)
    fake.luck = 1.2
    assert (fake.tune(), fake.raced[-1], fake.best.name) == (set(), "lucky", INPUT)


def test_values_are_checked_where_nothing_can_be_timed(fake):
    fake.change("right", 0.5), fake.change("wrong", error=1), fake.change("optional", 9, prior=0.5)
    fake.can_time = False
    assert (fake.tune(), fake.best.speedup) == ({"right"}, None)
