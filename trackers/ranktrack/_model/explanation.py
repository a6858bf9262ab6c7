"""Puts the verdict on an attempt into words. People and backends get the same ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ranktrack._model.outcome import Verdict
from ranktrack._model.records import Reason
from ranktrack._model.text import cut, rank_ranges

_WHAT_HAPPENED: dict[Reason, str] = {
    "exception": "ended with an error",
    "cuda_error": "had a CUDA error",
    "gpu_memory": "ran out of memory on the GPU",
    "host_memory": "ran out of memory on the host",
    "disk_full": "ran out of disk space",
    "native_crash": "crashed in native code",
    "collective_timeout": "timed out in a collective",
    "signal": "was ended by a signal",
    "aborted": "was aborted by abort_on",
    "lost": "was lost, and nothing is known of why",
}
_ABOUT_RESTART = {
    True: "A restart can help.",
    False: "A restart will not help, unless something is changed first.",
    None: "Whether a restart can help is not known.",
}
_MOST_SUSPECTS = 4
_MOST_LAST_WORDS = 4
_LONGEST_LINE = 300


def explain(verdict: Verdict, hosts: Mapping[int, str], world_size: int, usage: Sequence[str]) -> list[str]:
    """Returns lines that say who failed, how and where, and whether a restart can help.

    The indented ones are evidence. `usage` says who held the memory or disk that ran out.
    """
    evidence = [verdict.line, *_last_words(verdict), *usage]
    return [
        _headline(verdict, hosts, world_size),
        *(f"  {line}" for line in evidence if line),
        f"{verdict.note} {_ABOUT_RESTART[verdict.restart_helps]}".lstrip(),
    ]


def suspects_on_hosts(verdict: Verdict, hosts: Mapping[int, str]) -> str:
    """Returns a phrase such as "rank 37 (node5)", or "" if no rank is singled out."""
    suspects = verdict.suspects[:_MOST_SUSPECTS]
    if not suspects:
        return ""
    names = ", ".join(dict.fromkeys(hosts[rank] for rank in suspects if rank in hosts))
    who = f"{rank_ranges(suspects)} ({names})" if names else rank_ranges(suspects)
    others = len(verdict.suspects) - len(suspects)
    return f"{who} and {others:,} more" if others else who


def _headline(verdict: Verdict, hosts: Mapping[int, str], world_size: int) -> str:
    what = _WHAT_HAPPENED[verdict.reason]
    place = f", in {verdict.where}" if verdict.where else ""
    who = suspects_on_hosts(verdict, hosts)
    if not who:
        return f"The job {what}{place}."
    has_failed_itself = world_size == 1 or verdict.reason not in ("collective_timeout", "aborted")
    if has_failed_itself and verdict.rank == verdict.cause.rank:
        who = suspects_on_hosts(verdict._replace(suspects=verdict.suspects[:1]), hosts)
        first = " failed first: it" if world_size > 1 else ""
        return f"R{who[1:]}{first} {what}{place}."
    return f"The job {what}, because of {who}{place}."


def _last_words(verdict: Verdict) -> list[str]:
    """Returns the last lines that a process printed before it crashed, without its indented stack."""
    if verdict.reason != "native_crash":
        return []
    lines = [line for line in verdict.cause.text.splitlines() if line[:1].strip()]
    words = [line for line in lines if not (verdict.line[:40] in line or line.endswith(":"))]
    return [cut(line, _LONGEST_LINE) for line in words[-_MOST_LAST_WORDS:]]
