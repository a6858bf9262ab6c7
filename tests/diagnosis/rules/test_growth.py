"""The rule for shortages, on seeded curves. A curve gives the share of the limit in use at each second."""

import math
import random

import pytest

from ranktrack._model.growth import Trend
from ranktrack._model.resources import Gauge

LIMIT = 1 << 36
TICK = 10


def between(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def leak(rng, room):
    seconds = between(rng, 120, 1200)
    return (lambda t: room * t / seconds), seconds


def leak_of_days(rng, room):
    seconds = between(rng, 3600, 10 * 86400)
    return (lambda t: room * t / seconds), seconds


def quickening_leak(rng, room):
    seconds = between(rng, 180, 3600)
    return (lambda t: room * (t / seconds) ** 2), seconds


def staircase(rng, room, fitting=(3.05, 30)):
    every = between(rng, 45, 1800)
    steps = between(rng, *fitting)
    return (lambda t: room / steps * (t // every)), every * math.ceil(steps)


def third_checkpoint_will_not_fit(rng, room):
    return staircase(rng, room, fitting=(2.1, 2.95))


def leak_under_a_sawtooth(rng, room):
    seconds = between(rng, 600, 7200)
    every = between(rng, 20, 120)
    return (lambda t: room * (0.8 * t / seconds + 0.2 * (t / every % 1))), seconds


def cache(rng, room):
    seconds = between(rng, 5, 3600)
    # One that fills more of the room, or fills it within minutes, is a leak for all that can be seen.
    full = room * rng.uniform(0.1, 0.8 if seconds > 300 else 0.5)
    return (lambda t: full * min(t / seconds, 1)), 3 * seconds + 300


def cache_that_fills_ever_slower(rng, room):
    seconds = between(rng, 5, 1200)
    full = room * rng.uniform(0.3, 0.9 if seconds > 100 else 0.7)
    return (lambda t: full * (1 - math.exp(-t / seconds))), 6 * seconds + 300


def start_up(rng, room):
    seconds = rng.uniform(1, 40)
    full = room * rng.uniform(0.5, 0.95)
    return (lambda t: full * min(t / seconds, 1)), 1200


def sawtooth(rng, room):
    every = between(rng, 3, 1200)
    full = room * rng.uniform(0.2, 0.5 if 50 < every < 300 else 0.8)
    return (lambda t: full * (t / every % 1)), 8 * every + 600


def rotated_checkpoints(rng, room):
    every = between(rng, 120, 1200)
    kept = rng.randint(1, 4)
    each = room / (kept + rng.uniform(1.1, 3))
    return (lambda t: each * (min(t // every, kept) + (t % every > every - 15))), 10 * every


def nearly_full(rng, room):
    return (lambda t: room * 0.97), 3600


def follow(shape, seed):
    """Returns how long before the curve's end the first warning came, if any did, and the curve's length."""
    rng = random.Random(seed)
    base = rng.uniform(0.05, 0.8)
    room = 1 - base
    curve, end = shape(rng, room)
    noise = room * rng.choice([0, 0.001, 0.005])
    is_disk = "checkpoint" in shape.__name__ or (shape in (leak, staircase, nearly_full) and seed % 2)
    trend = Trend()
    now = -rng.uniform(0, 300)
    while now < end:
        used = base + curve(max(now, 0)) + rng.gauss(0, noise)
        trend.add(now, Gauge("disk:/" if is_disk else "host_memory", int(used * LIMIT), LIMIT), judge=True)
        if trend.shortage:
            return end - now, end
        now += max(TICK, end / 150)
    return None, end


FAULTS = [
    leak,
    leak_of_days,
    quickening_leak,
    staircase,
    third_checkpoint_will_not_fit,
    leak_under_a_sawtooth,
]
HEALTHY = [cache, cache_that_fills_ever_slower, start_up, sawtooth, rotated_checkpoints, nearly_full]


@pytest.mark.slow
@pytest.mark.parametrize("shape", FAULTS)
def test_what_will_run_out_is_warned_of_in_time(shape):
    leads = [follow(shape, seed) for seed in range(20)]
    # The warning takes up to three seconds more to be given.
    assert sum(lead is not None and lead > max(33, end / 50) for lead, end in leads) >= 19


@pytest.mark.slow
@pytest.mark.parametrize("shape", HEALTHY)
def test_what_levels_off_is_no_shortage(shape):
    assert [seed for seed in range(20) if follow(shape, seed)[0] is not None] == []


def states_along(curve, seconds):
    trend = Trend()
    for now in range(0, seconds, TICK):
        trend.add(now, Gauge("host_memory", int(curve(now) * LIMIT), LIMIT), judge=True)
        yield trend.shortage


def test_a_shortage_says_when_it_will_run_out_and_ends_soon_after_the_growth():
    states = list(states_along(lambda t: min(t, 900) / 1000, 1200))
    assert states[90].seconds_left == pytest.approx(100, rel=0.02)
    assert not any(states[:80] + states[100:])


def test_a_staircase_stays_short_between_its_steps():
    states = list(states_along(lambda t: t // 600 / 4.5, 3000))
    assert not any(states[:240])
    assert all(states[241:])


def test_a_height_from_which_it_has_come_back_twice_is_no_shortage():
    states = list(states_along(lambda t: 0.95 * (t / 600 % 1), 6000))
    assert any(states[:60])
    assert not any(states[130:])


def test_weeks_of_history_stay_small():
    trend = Trend()
    for now in range(0, 30 * 86400, 900):
        trend.add(now, Gauge("host_memory", 1, 2), judge=False)
    assert len(trend._history) < 500
