"""Says where a straggler loses its time."""

from __future__ import annotations

from collections import defaultdict

from ranktrack._diagnosis.leads import Lead, Profiles
from ranktrack._model.evidence import Profile

_EXPLAINS = 0.4  # a function or phase is named if it has this much of the lead


def _excess(own: Profile, lead: Lead) -> dict[str, float]:
    return {
        place: own.places.get(place, 0) - lead.usual.get(place, 0) for place in {*own.places, *lead.usual}
    }


def slow_function(own: Profile, lead: Lead) -> str | None:
    by_function: dict[str, float] = defaultdict(float)
    for place, share in _excess(own, lead).items():
        by_function[_function(place)] += share
    function = max(by_function, key=by_function.__getitem__, default=None)
    return function if function and by_function[function] >= _EXPLAINS * lead.share else None


def explain(profiles: Profiles, rank: int, lead: Lead) -> tuple[str | None, list[str]]:
    """The line in which the rank loses the time, and the evidence."""
    own, where = profiles[rank], None
    if (function := slow_function(own, lead)) is None:
        lines = ["it is slower everywhere: look for other work on its node, or for larger batches"]
        lines += ["rank 0 also stores all that is logged, which takes long with very many keys"] * (rank == 0)
    else:
        excess = _excess(own, lead)
        where = max((place for place in excess if _function(place) == function), key=excess.__getitem__)
        usual = lead.usual.get(where, 0)
        lines = [f"it spends {own.places[where]:.0%} of its time in {where}, where {usual:.0%} is usual"]
    peer = min(profiles.values(), key=lambda profile: abs(profile.busy.share - (own.busy.share - lead.share)))
    longer = {n: t.seconds - peer.phases[n].seconds for n, t in own.phases.items() if n in peer.phases}
    phase = max(longer, key=longer.__getitem__, default=None)
    if phase is not None and longer[phase] >= _EXPLAINS * lead.share * own.seconds:
        lines[0] += f" (phase {phase!r})"
        where = where or phase
    return where, lines + [f"the others wait for it in {peer.waits_in}"] * bool(peer.waits_in)


def _function(place: str) -> str:
    """Without the line."""
    return f"{place.partition(':')[0]} {place.rpartition(' in ')[2]}"
