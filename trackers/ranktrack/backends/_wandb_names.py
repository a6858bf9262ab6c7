"""The names that W&B accepts in a run's history."""

from __future__ import annotations

from ranktrack.backends._names import NOT_A_PATH, Names, Rule

STEP = "step"
"""W&B drops a row whose own step goes back, so ours is a value in the row, and the x-axis."""
_OURS = rf"^_|^{STEP}$|^ranktrack/"
KEY = Rule("key", 1024, reserved=_OURS)
MEDIA = Rule("media key", 150, r'[\\<>:"|?*]', f"{NOT_A_PATH}|{_OURS}", file=True)


class HistoryKeys(Names):
    """W&B does not show keys under `system/`, so they move below a prefix that no other key can have."""

    def __missing__(self, name: str) -> str:
        adapted = super().__missing__(name)
        self[name] = f"ranktrack/{adapted}" if adapted.startswith("system/") else adapted
        return self[name]
