"""What rank 0 knows of each rank's state, and who is to look into one that has fallen silent."""

from __future__ import annotations

from collections.abc import Iterator

from ranktrack._coordinator.membership import Membership
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import Beacon, Heartbeat, Inspection, InspectRequest, RankState

_MOST_INSPECTIONS = 8
_FIRST_RETRY = 4.0


class Roster:
    """Only the coordinator's thread calls it. Times are those of `time.monotonic`."""

    def __init__(self, membership: Membership) -> None:
        self.beacons: dict[int, Beacon] = {}
        self._membership = membership
        self._states: dict[int, RankState] = {}
        self._inspect_at: dict[int, float] = {}
        """The silence at which a rank is next inspected."""

    def add(self, rank: int, message: Heartbeat | Beacon | Inspection | CauseEntry) -> None:
        state = self._state(message.of if isinstance(message, Inspection) else rank)
        if isinstance(message, Heartbeat):
            state.pulse = message
        elif isinstance(message, Beacon):
            self.beacons[rank] = message
        elif isinstance(message, Inspection):
            state.inspection = message
        elif not message.handled and message.status != "running":
            state.ending = message.status

    def states(self, now: float, silent_after: float) -> list[RankState]:
        """Of all that have joined, in order."""
        found = []
        finished = self._membership.finished
        for rank, heard in sorted(self._membership.last_heard().items()):
            state = self._state(rank)
            state.ending = state.ending or ("finished" if rank in finished else None)
            state.silence = round(now - heard, 1)
            state.is_silent = state.silence > silent_after and bool(rank) and not state.ending
            if state.inspection and not state.is_silent:
                state.inspection = None
            found.append(state)
        return found

    def inspections(self, states: list[RankState]) -> Iterator[InspectRequest]:
        """For the silent ranks that have a neighbour who answers, at longer and longer intervals."""
        silent = {
            state.rank: state.silence for state in states if state.is_silent and state.rank in self.beacons
        }
        self._inspect_at = {rank: self._inspect_at.get(rank, 0) for rank in silent}
        due = [rank for rank, silence in silent.items() if silence >= self._inspect_at[rank]]
        if not due or len(silent) > _MOST_INSPECTIONS:
            return
        able = (s.rank for s in reversed(states) if s.rank in self.beacons and not (s.is_silent or s.ending))
        neighbours = {self.beacons[rank].process[0]: rank for rank in able}
        for rank in due:
            self._inspect_at[rank] = max(silent[rank] + _FIRST_RETRY, 1.5 * silent[rank])
            by = neighbours.get(self.beacons[rank].process[0])
            if by is not None:
                yield InspectRequest(by, rank, self.beacons[rank])

    def _state(self, rank: int) -> RankState:
        if rank not in self._states:
            self._states[rank] = RankState(rank, self._membership.host_of.get(rank, ""))
        return self._states[rank]
