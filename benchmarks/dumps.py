"""python -m benchmarks.dumps FILE: gives flight-recorder dumps of real hangs to the stall rule.

FILE is gzipped JSON: `{case: {"faulty_ranks": [...], "dumps": {rank: dump}}}`. The rule gets only the
counters that a live rank would send, and no stacks. The dumps' entries only tell which group a status belongs
to and whether it has sends, which a live rank learns from the groups themselves.
"""

from __future__ import annotations

import argparse
import gzip
import json
import sys
from pathlib import Path
from typing import Any

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.stalls import StallRule
from ranktrack._model.evidence import (
    CollectiveCounts,
    GroupCounts,
    Heartbeat,
    Location,
    RankState,
    pack_ranks,
)

Dump = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    cases = json.loads(gzip.decompress(parser.parse_args().file.read_bytes()))
    are_right = []
    for name, case in cases.items():
        dumps = {int(rank): dump for rank, dump in case["dumps"].items()}
        [update] = StallRule().check(_job(dumps))
        are_right.append(list(update.finding.ranks) == sorted(case["faulty_ranks"]))
        print(f"{name}: faulty {case['faulty_ranks']}, named {list(update.finding.ranks)}")
        print(f"  {update.finding.text}\n")
    sys.exit(not all(are_right))


def _job(dumps: dict[int, Dump]) -> JobState:
    heartbeat = Heartbeat(location=Location("?", "", "working"), idle=60, usual_gap=1, is_idle=True)
    return JobState(
        world_size=len(dumps),
        states=[RankState(rank, "", heartbeat) for rank in sorted(dumps)],
        counts={rank: _counts(dump, dumps) for rank, dump in dumps.items()},
    )


def _counts(dump: Dump, dumps: dict[int, Dump]) -> CollectiveCounts:
    # A rank may have no entries. Those with the same statuses have made the same kinds of group in one order.
    alike = [each for each in dumps.values() if each["pg_status"].keys() == dump["pg_status"].keys()]
    entries = [entry for each in alike for entry in each["entries"]]
    kinds = {entry["pg_id"]: entry["process_group"][1] for entry in entries}
    sending = {entry["pg_id"] for entry in entries if entry["is_p2p"]}
    configs = {config["desc"]: config for config in dump["pg_config"].values()}
    groups = []
    for number, kind in kinds.items():
        status = dump["pg_status"][str(number)]
        queued = int(status["last_enqueued_collective"])
        completed = int(status["last_completed_collective"])
        has_sends = number in sending
        counts = GroupCounts(
            configs[kind]["name"],
            pack_ranks(json.loads(configs[kind]["ranks"])),
            on_gpu=True,
            queued=0 if has_sends else queued,
            completed=None if has_sends else completed,
            is_pending=queued != completed,
            has_sends=has_sends,
        )
        groups.append(counts)
    return CollectiveCounts(tuple(groups))


if __name__ == "__main__":
    main()
