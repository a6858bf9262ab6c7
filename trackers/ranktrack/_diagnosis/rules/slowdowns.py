"""Finds a whole job that has become lastingly slower, and the part of its step that has grown.

`paces.py` finds a rise in the step times, and the ranks' samples say where the time has gone.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, Rule
from ranktrack._diagnosis.rules.paces import LATEST, SLOWER, PaceHistory, Rise, Stretch, merged
from ranktrack._diagnosis.rules.stragglers.rule import StragglerRule
from ranktrack._diagnosis.rules.training.tables import Moment
from ranktrack._diagnosis.rules.wording import duration, paragraph, quoted
from ranktrack._model.evidence import Heartbeat
from ranktrack._model.profiles import COMMUNICATION, GPU, GPU_OR_COMMUNICATION, PROFILE_SECONDS
from ranktrack._model.records import Finding
from ranktrack._model.training import OptimizerSteps

_LOST_SECONDS = 15.0
"""A slowdown is reported once it has cost this much time."""
_NOISE = 2.5
_LOST_TO_NOISE = 60.0
"""A busy machine slows a job by up to this factor. Unless one line has grown, that must cost this much."""
_STRAGGLER_SEARCH = 90.0
"""If some ranks may be behind a slowdown, the straggler rule has this many seconds to name them."""
_MOST = 2 / 3
_PART = 1 / 3
"""A place explains a slowdown if it has most of the growth, and is worth naming if it has a part."""
_SAMPLED_RANKS = 16
_WAITS = {
    GPU: "waiting for the GPU",
    COMMUNICATION: "communication",
    GPU_OR_COMMUNICATION: "waiting for the GPU, which may compute or communicate,",
}


class _Part(NamedTuple):
    """A place or a phase, with its share of the step's growth and its seconds in each step."""

    share: float
    name: str
    old: float
    new: float

    def describe(self, subject: str) -> str:
        old = f"about {duration(self.old)}" if self.old else "too little to be seen"
        return f"{subject} takes about {duration(self.new)} of each step. Before, it took {old}"


class _Slowdown:
    """Compares the slow stretches of a rise with those before it."""

    def __init__(self, rise: Rise) -> None:
        self.rise = rise
        self.old = _step_seconds(rise.before)
        self.new = _step_seconds(rise.slow)
        self.lost = (self.new - self.old) * sum(each.steps for each in rise.slow)
        self.lasted = sum(each.seconds for each in rise.slow)

        # The samples of a stretch reach back a few seconds, and its phases as far as a profile does.
        self._before = _without_pauses(rise.before)
        self._after = _without_pauses(rise.slow[len(rise.slow) // 3 :])
        self.places = self._parts(self._after, lambda stretch: stretch.places)
        settled = [each for each in rise.slow if each.began.time >= rise.onset.time + PROFILE_SECONDS]
        self.phases = self._parts(_without_pauses(settled), lambda stretch: stretch.phases) if settled else []
        self.line = next((part for part in self.places[:1] if part.name not in _WAITS), None)

    @property
    def where(self) -> str | None:
        part = self.line or next(iter(self.phases), None)
        return part.name if part else None

    @property
    def is_in_one_line(self) -> bool:
        return self.line is not None and self.line.share >= _MOST

    def share_of(self, place: str) -> float:
        return next((part.share for part in self.places if part.name == place), 0.0)

    def is_real(self) -> bool:
        """Returns whether the collectives have slowed too, where the steps alone do not show that.

        Logged steps also seem longer once the script logs less often, and so do the steps of a host that has
        run ahead of its GPU and then meets the full queue.
        """
        if self.is_in_one_line and self.rise.onset.optimizer_step is not None:
            return True
        if not (self._before.collectives and self._after.collectives):
            return True
        old_rate = self._before.collectives / self._before.sampled
        new_rate = self._after.collectives / self._after.sampled
        return old_rate / new_rate >= math.sqrt(self.new / self.old)

    def describe(self) -> str:
        step, logged_step, time = self.rise.onset
        onset = f"logged step {logged_step}" if step is None else Moment(step, logged_step, time)
        lines = [part.describe(_WAITS.get(part.name, part.name)) for part in self.places]
        lines += [part.describe(f"the phase {quoted(part.name)}") for part in self.phases[:1]]
        if self.is_in_one_line:
            advice = "look at what that line waits for, and at whether its work has grown"
        elif self.share_of(COMMUNICATION) >= _MOST:
            advice = "look at the network, and for work that delays one rank or another"
        else:
            advice = "unless the sequences or batches are meant to have grown, look at the machines"
        return paragraph(
            f"a step takes {duration(self.new)}, and used to take {duration(self.old)}",
            f"that began at about {onset}, and has cost {duration(self.lost)} so far",
            *lines,
            advice,
        )

    def _parts(self, after: Stretch, totals_of: Callable[[Stretch], Mapping[str, int]]) -> list[_Part]:
        """Returns those that have a part in the growth, the largest first."""
        parts = []
        for name, total in totals_of(after).items() if self._before.sampled else ():
            old = self.old * totals_of(self._before).get(name, 0) / self._before.sampled
            new = self.new * total / after.sampled
            parts.append(_Part((new - old) / (self.new - self.old), name, old, new))
        return sorted((part for part in parts if part.share >= _PART), reverse=True)


class SlowdownRule(Rule):
    """Owns the history of one run's pace, and the finding that is open."""

    subscribes_to = (OptimizerSteps,)

    def __init__(self, stragglers: StragglerRule) -> None:
        self._stragglers = stragglers
        self._history = PaceHistory()
        self._open: tuple[_Slowdown, FindingUpdate] | None = None
        self._has_alerted = False

    def begin_run(self) -> None:
        """Forgets the pace, since a deferred tracker's next run is another trial."""
        self._history = PaceHistory()
        self._open = None
        self._has_alerted = False

    def add(self, rank: int, message: OptimizerSteps, now: float) -> None:
        self._history.add_optimizer_steps(rank, message)

    def check(self, job: JobState) -> list[FindingUpdate]:
        if job.has_failed:
            return []
        if self._stragglers.current and not self._open:  # The pace is that rank's doing.
            self._history.restart()
        self._history.add_logged_steps(job)
        if self._history.current:
            # The stride is odd, so that the ranks are not all at the same place in their nodes.
            for state in job.states[:: len(job.states) // _SAMPLED_RANKS | 1]:
                if state.heartbeat and not (state.ending or state.is_silent):
                    _add_samples(self._history.current, state.heartbeat)

        ending = self._open and self._ending(self._open[0])
        if self._open and ending:
            _, update = self._open
            self._open = None
            self._history.restart()
            return [update.as_resolved(ending)]
        for slowdown in map(_Slowdown, self._history.take_rises()):
            if self._is_news(slowdown) and _is_sure(slowdown, job):
                return [self._report(slowdown, job)]
        return []

    def _is_news(self, slowdown: _Slowdown) -> bool:
        if self._open is None:
            return True
        known, _ = self._open
        has_found_where = known.where is None and slowdown.where is not None
        return not self._stragglers.current and (has_found_where or slowdown.new >= SLOWER * known.new)

    def _report(self, slowdown: _Slowdown, job: JobState) -> FindingUpdate:
        # More computation is most often meant, as in a curriculum, and so calls nobody.
        is_fault = slowdown.is_in_one_line or slowdown.share_of(COMMUNICATION) >= _MOST
        alerts = is_fault and not self._has_alerted
        self._has_alerted |= alerts
        onset = slowdown.rise.onset
        earlier = self._open[1] if self._open else None
        finding = Finding(
            kind="slowdown",
            ranks=(),
            step=onset.logged_step,
            where=slowdown.where,
            text=slowdown.describe(),
            time=earlier.finding.time if earlier else job.wall_time,
        )
        identity = earlier.identity if earlier else ("slowdown", job.now)
        update = FindingUpdate(finding, identity, "slowdown", alerts=alerts, began=onset.time)
        self._open = slowdown, update
        return update

    def _ending(self, slowdown: _Slowdown) -> str | None:
        """Returns why the open finding no longer holds, if it does not."""
        if self._stragglers.current and slowdown.line is None and slowdown.share_of(GPU) < _MOST:
            return "a straggler has been named since"
        scales = self._history.scales
        if slowdown.rise.scale >= len(scales):
            return None
        seconds = _step_seconds(list(scales[slowdown.rise.scale])[-LATEST:])
        if seconds > math.sqrt(SLOWER) * slowdown.rise.usual:
            return None
        return f"a step has come back to {duration(seconds)} since"


def _add_samples(stretch: Stretch, heartbeat: Heartbeat) -> None:
    spending = heartbeat.spending
    profile = heartbeat.profile
    if spending is None:
        return
    stretch.sampled += spending.milliseconds
    stretch.collectives += spending.collectives
    stretch.places.update(spending.places)
    if profile and profile.seconds:
        for name, total in profile.phases.items():
            stretch.phases[name] += round(spending.milliseconds * total.seconds / profile.seconds)


def _is_sure(slowdown: _Slowdown, job: JobState) -> bool:
    """Returns whether it can be neither noise, nor the effect of a straggler that is yet to be named."""
    may_be_noise = slowdown.new < _NOISE * slowdown.old and not slowdown.is_in_one_line
    if slowdown.lost < (_LOST_TO_NOISE if may_be_noise else _LOST_SECONDS) or not slowdown.is_real():
        return False
    if job.world_size == 1 or slowdown.lasted >= _STRAGGLER_SEARCH:
        return True
    profiles = [state.profile for state in job.states if state.profile]
    if not profiles or slowdown.share_of(GPU_OR_COMMUNICATION):
        return False
    line = slowdown.line
    if line:  # It is no straggler's if it has grown on most ranks.
        share = statistics.median_low(profile.code_lines.get(line.name, 0) for profile in profiles)
        if share * slowdown.new - line.old >= _MOST * (slowdown.new - slowdown.old):
            return True
    # A straggler is busier than the other ranks by the share of the time that it costs.
    busy = [profile.busy.share for profile in profiles]
    return max(busy) - statistics.median_low(busy) < _PART * (1 - slowdown.old / slowdown.new)


def _step_seconds(stretches: Sequence[Stretch]) -> float:
    return statistics.median(each.step_seconds for each in stretches)


def _without_pauses(stretches: Sequence[Stretch]) -> Stretch:
    longest = SLOWER * _step_seconds(stretches)
    return merged([each for each in stretches if each.step_seconds <= longest])
