"""Turns the rises that `levels.py` finds into findings: which ranks had one first, and what to say of it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.levels import Curve, Rise, When
from ranktrack._diagnosis.rules.training.tables import Moment
from ranktrack._diagnosis.rules.wording import paragraph, quoted, ranks_on_hosts
from ranktrack._model.arrays import Floats, Indexes
from ranktrack._model.records import Finding

_OWN_PAST = 8
"""A rank is compared with its own values at so many steps."""


class RateJump(NamedTuple):
    """At this optimizer step the learning rate leapt from the highest that it had been."""

    step: int
    before: float
    after: float


@dataclass
class _Event:
    """The rises of one watch's curves that overlap."""

    first: Rise
    jumped: tuple[int, ...] = ()
    """These few ranks jumped while others were as they had been."""
    suspects: tuple[int, ...] = ()
    is_fault: bool = False
    rises: dict[int, Rise] = field(default_factory=dict)
    """This has the latest rise of each curve that has had one, by the curve's index."""
    reported: tuple[object, ...] = ()


class RiseWatch:
    """Follows curves that share their steps: one logged key, or an optimizer's loss and then its gradient.

    A curve has the highest of the ranks' values, so that one rank's bad batch is not averaged away.
    """

    def __init__(self, curves: Sequence[Curve], key: str | None = None) -> None:
        self.curves = curves
        self.may_name_ranks = True
        self.rate_jump: RateJump | None = None
        self._key = key
        self._event: _Event | None = None
        self._past: deque[tuple[Indexes, Floats]] = deque(maxlen=_OWN_PAST)

    def add(
        self, values: Floats, ranks: Indexes, whens: Sequence[When], job: JobState
    ) -> list[FindingUpdate]:
        """Takes values by curve, step and rank, with NaN where there is none. It returns what has changed."""
        updates = []
        highest = np.fmax.reduce(values, axis=2).T.tolist()
        for row, when in enumerate(whens):
            for index, value in enumerate(highest[row]):
                if value in (0, -1) or not math.isfinite(value):  # The first two stand in for no loss.
                    continue
                rise = self.curves[index].add(value, when)
                if not rise or self.curves[0].is_signed:
                    continue
                if not self._event:
                    self._event = self._begin(rise, index, values[index, : row + 1], ranks, job.world_size)
                rise.is_fault |= self._has_followed_rate(rise)
                self._event.rises[index] = rise
                self._event.is_fault |= rise.is_fault
            if self._event and not any(curve.rise for curve in self.curves):
                updates += self._news(self._event, job, is_over=True)
                self._event = None
        if self._event:
            updates += self._news(self._event, job, is_over=False)
        self._past.append((ranks, values[:, -_OWN_PAST:].copy()))
        return updates

    def _has_followed_rate(self, rise: Rise) -> bool:
        return self.rate_jump is not None and abs(rise.began[0] - self.rate_jump.step) <= _OWN_PAST

    def _begin(self, rise: Rise, index: int, rows: Floats, ranks: Indexes, world_size: int) -> _Event:
        """Returns a new event, with the few ranks that jumped in the last row while others were normal.

        To name them, most ranks must have a value. That rules out a pipeline, whose last stage shows the
        others' faults.
        """
        is_gradient_norm = self._key and not self.curves[index].is_loss  # A pipeline's stages all log one.
        if is_gradient_norm or not rise.is_sudden or (rise.is_smoothed and not rise.is_fault):
            return _Event(rise)
        past = [(some, row) for some, values in self._past for row in values[index]]
        past += [(ranks, row) for row in rows[-_OWN_PAST - 1 : -1]]
        own = np.full((_OWN_PAST, world_size), np.nan)
        for own_row, (some, row) in zip(own, past[::-1], strict=False):
            own_row[some] = row
        lowest = np.fmin.reduce(own)[ranks]
        highest = np.fmax.reduce(own)[ranks]
        values = rows[-1]
        has_jumped = values > rise.ordinary
        # A short last batch scatters the losses of all ranks, some of them downwards.
        margin = rise.ordinary / rise.usual
        is_normal = ~has_jumped & (values > 0) & (lowest / margin <= values) & (values <= highest * margin)
        jumped = int(has_jumped.sum())
        normal = int(is_normal.sum())
        if jumped > normal or np.isnan(highest[has_jumped]).any():
            return _Event(rise)
        if values[has_jumped].min() / values[is_normal].max() < margin**1.5:
            return _Event(rise)
        few = tuple(ranks[has_jumped].tolist())
        if self.may_name_ranks and 2 * (jumped + normal) > world_size:
            return _Event(rise, few, suspects=few, is_fault=not rise.may_be_hard_batch)
        return _Event(rise, few)

    def _news(self, event: _Event, job: JobState, *, is_over: bool) -> list[FindingUpdate]:
        """Returns the event's update, if it has changed. `alerts` says that it is worth an alert."""
        index = min(event.rises)
        rise = event.rises[index]
        # The peak is told again only when it has gained a digit.
        state = index, rise.has_diverged, event.is_fault, is_over, job.is_final, int(math.log10(rise.peak))
        if state == event.reported:
            return []
        event.reported = state
        _, logged_step, began = event.first.began
        finding = Finding(
            kind="divergence" if rise.has_diverged else "spike",
            ranks=event.suspects,
            step=None if math.isnan(logged_step) else int(logged_step),
            key=self._key,
            text=self._describe(event, index, job),
            resolved=is_over,
            time=began,
        )
        return [FindingUpdate(finding, (self, event.first.began), self, alerts=event.is_fault, began=began)]

    def _describe(self, event: _Event, index: int, job: JobState) -> str:
        rise = event.rises[index]
        name = quoted(self._key) if self._key else ["the loss", "the gradient"][index]
        verb = "has diverged since" if rise.has_diverged else "jumped at"
        headline = f"{name} {verb} {self._step(event.first.began)}"
        evidence = f"It rose from about {rise.usual:.4g} to {rise.peak:.4g}."
        if self.rate_jump and self._has_followed_rate(event.first):
            step, before, after = self.rate_jump
            change = f"from at most {before:.3g} to {after:.3g}"
            evidence += f" At optimizer step {step} the learning rate went {change}."
        if event.jumped and not event.suspects:
            where = ranks_on_hosts(event.jumped, job.hosts)
            evidence += f" It showed first on {where}, but may have come from another rank."
        if index == 0 and event.first is event.rises.get(1):
            evidence += " The gradient jumped before it."
        if rise.is_back:
            is_single = rise.last_high == event.first.began
            evidence += (
                " It lasted one step." if is_single else f" It lasted until {self._step(rise.last_high)}."
            )
        elif rise.ended:
            evidence += f" It was still about {rise.latest:.4g} at {self._step(rise.ended)},"
            evidence += " and is judged from there."
        elif (job.is_final or rise.has_diverged) and rise.values and rise.values[-1] > rise.ordinary:
            evidence += f" It has not come back, and was last {rise.values[-1]:.4g}."

        if event.suspects:
            headline += f", first on {ranks_on_hosts(event.suspects, job.hosts)}"
        if not event.is_fault:
            advice = "A hard batch or a change of data can do that too, so this raises no alert."
        elif event.suspects:
            advice = "Look at that batch, and at that GPU if it happens there again."
        else:
            advice = "Look at the learning rate, at gradient clipping, and at the data of those steps."
        good = f"The last good step was {self._step(event.first.last_good)}."
        if not rise.is_back:
            good += " To go back, load a checkpoint from before it."
        return paragraph(headline, evidence, good, advice)

    def _step(self, when: When) -> str:
        step, logged_step, time = when
        if self._key:
            return f"step {step:.0f}"
        return str(Moment(int(step), None if math.isnan(logged_step) else int(logged_step), time))
