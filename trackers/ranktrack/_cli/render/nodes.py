"""Shows each node's CPUs, memory, disks and GPUs, from the latest readings of its ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from rich.text import Text

from ranktrack._cli.render import grid, terminal
from ranktrack._model.evidence import RankState
from ranktrack._model.resources import Gauge, GpuFault, Usage, size

_MOST_NODES = 4
_OF_A_RANK = ("gpu_memory", "address_space")


class _Node(NamedTuple):
    host: str
    ranks: list[int]
    cpu_percent: float | None
    gauges: dict[str, Gauge]
    gpus: list[dict[str, float]]
    faults: list[GpuFault]

    @property
    def urgency(self) -> tuple[bool, float]:
        is_short = any(gauge.shortage for gauge in self.gauges.values())
        return bool(self.faults) or is_short, max((each.fullness for each in self.gauges.values()), default=0)


def table(states: Sequence[RankState], width: int) -> list[Text]:
    """Returns a line for each node, or for those in trouble and the fullest. It is empty without readings."""
    nodes = nodes_of(states)
    if not nodes:
        return []
    shown = nodes
    if len(nodes) > _MOST_NODES:
        shown = sorted(nodes, key=lambda node: node.urgency, reverse=True)[: _MOST_NODES - 1]
    cells = [cells_of(node) for node in shown]
    headings = [heading for heading in cells[0] if any(of_node[heading] != "-" for of_node in cells)]
    rows = [[Text(heading, "bold") for heading in headings]]
    rows += [[terminal.line(of_node[heading]) for heading in headings] for of_node in cells]
    widths = grid.natural_widths(rows)
    grid.narrow_widest(widths, width, dict.fromkeys(range(len(headings)), 3))
    lines = [grid.aligned(row, widths) for row in rows]
    if len(shown) < len(nodes):
        note = f"and {len(nodes) - len(shown):,} more nodes: see --json"
        lines += terminal.wrapped(note, width, "dim")
    return lines


def as_json(states: Sequence[RankState]) -> list[dict[str, Any]]:
    return [
        {
            "host": node.host,
            "ranks": node.ranks,
            "cpu_percent": node.cpu_percent,
            "resources": {key: _gauge_as_json(gauge) for key, gauge in node.gauges.items()},
            "gpus": node.gpus,
            "gpu_faults": [msgspec.structs.asdict(fault) for fault in node.faults],
        }
        for node in nodes_of(states)
    ]


def usage_as_json(usage: Usage | None) -> dict[str, Any] | None:
    if not usage:
        return None
    resources = {gauge.key: _gauge_as_json(gauge) | {"own": gauge.own} for gauge in usage.gauges}
    return {"time": usage.time, "gpu": usage.gpu, "resources": resources}


def most_held(states: Iterable[RankState], key: str) -> str:
    """Returns the most that one of these ranks holds of a resource, or "-"."""
    gauges = (state.usage.gauge(key) for state in states if state.usage)
    most = max((gauge.own for gauge in gauges if gauge), default=None)
    return "-" if most is None else size(most)


def _gauge_as_json(gauge: Gauge) -> dict[str, Any]:
    seconds_left = gauge.shortage.seconds_left if gauge.shortage else None
    return {"used": gauge.used, "limit": gauge.limit, "seconds_left": seconds_left}


def nodes_of(states: Sequence[RankState]) -> list[_Node]:
    by_host: dict[str, dict[int, Usage]] = defaultdict(dict)
    for state in states:
        if state.usage:
            by_host[state.host][state.rank] = state.usage
    return [_node(host, usages) for host, usages in by_host.items()]


def _node(host: str, usages: dict[int, Usage]) -> _Node:
    """Takes the fullest of the ranks' readings of each resource, since each may have a limit of its own."""
    gauges = [gauge for usage in usages.values() for gauge in usage.gauges if gauge.key not in _OF_A_RANK]
    gpus: dict[tuple[int, str], dict[str, float]] = {}
    for rank, usage in usages.items():
        for key, value in usage.hardware.items():
            if key.startswith("gpu/"):
                _, index, name = key.split("/")
                gpus.setdefault((rank, index), {"index": int(index), "seen_by": rank})[name] = value
    loads = (usage.hardware["cpu_percent"] for usage in usages.values() if "cpu_percent" in usage.hardware)
    return _Node(
        host,
        list(usages),
        next(loads, None),
        {gauge.key: gauge for gauge in sorted(gauges, key=lambda gauge: gauge.fullness)},
        list(gpus.values()),
        list(dict.fromkeys(fault for usage in usages.values() for fault in usage.faults)),
    )


def cells_of(node: _Node) -> dict[str, str]:
    memory = node.gauges.get("host_memory")
    disks = [
        f"{gauge.fullness:.0%} {'of inodes' if gauge.kind == 'inodes' else 'full'} "
        f"({gauge.key.partition(':')[2] or '/dev/shm'})"
        for gauge in sorted(node.gauges.values(), key=lambda gauge: -gauge.fullness)
        if gauge is not memory and (gauge.kind != "inodes" or gauge.fullness > 0.5)
    ]
    return {
        "NODE": node.host or "-",
        "CPU": "-" if node.cpu_percent is None else f"{node.cpu_percent:.0f}%",
        "MEMORY": f"{memory.fullness:.0%} of {size(memory.limit)}" if memory else "-",
        "DISKS": ", ".join(disks) or "-",
        "GPUS": _gpus_cell(node),
    }


def _gpus_cell(node: _Node) -> str:
    parts = [f"GPU {fault.index} {fault.text}" for fault in node.faults[:1]]
    for name in ("load", "memory"):
        values = [gpu[f"{name}_percent"] for gpu in node.gpus if f"{name}_percent" in gpu]
        if values:
            ends = dict.fromkeys(f"{value:.0f}" for value in (min(values), max(values)))
            parts.append(f"{name} {'-'.join(ends)}%")
    return ", ".join(parts) or "-"
