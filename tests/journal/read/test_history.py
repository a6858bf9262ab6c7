"""Random histories of resumes, rewinds and forks, against a plain model."""

import contextlib
import math
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrack import TrackerError, read_run
from ranktrack._coordinator.runs.plan import RunPlan
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._delivery.cursors import Cursor
from ranktrack._delivery.feed import Feed
from ranktrack._journal import lines
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.read import index, point_store, segments, series
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.write.forking import ForkParent
from ranktrack._model.entries import DefinitionEntry, NewFile, NewMedia, RewindEntry, RowsEntry, StepsWanted
from ranktrack._model.records import Annotation, Image, Point, Rows
from ranktrack._runtime.warnings import Warnings
from tests.journal.read.test_index import harm
from tests.journal.storages import Journal, block

STEPS = st.integers(-1, 12)
LOGS = st.tuples(
    st.just("log"),
    st.sets(st.sampled_from("ab"), min_size=1),
    st.sets(STEPS, min_size=1),
    st.lists(st.integers(0, 99), min_size=14, max_size=14),
)
OTHERS = st.tuples(st.sampled_from(["rewind", "rewind", "rows", "image"]), st.none() | STEPS)
ATTEMPTS = st.tuples(
    st.integers(0, 9),
    st.none() | st.none() | STEPS,
    st.lists(LOGS | OTHERS, min_size=1, max_size=4),
    st.sampled_from(["finish", "kill", "harm the index"]),
)


@dataclass
class Item:
    key: str
    step: int
    value: int
    attempt: int
    is_abandoned: bool = False


@dataclass
class Model:
    """All that a run has logged, in order."""

    items: list = field(default_factory=list)
    parent: tuple | None = None

    def line(self, *keys):
        return [(item.step, item.value) for item in self.items if item.key in keys and not item.is_abandoned]

    def next_step(self, key):
        return self.line(key)[-1][0] + 1 if self.line(key) else 0

    def next_record_step(self, key, attempt):
        """Rows and images go on from this attempt's last step, or else from the highest that survives."""
        own = [item.step for item in self.items if item.key == key and item.attempt == attempt]
        return 1 + (own[-1] if own else max((step for step, _ in self.line(key)), default=-1))

    def check(self, folder):
        run = read_run(folder)
        replay = Replay(folder).advance()
        summary = {}
        sent, columns = delivered(folder)
        for key in "ab":
            line = self.line(key)
            every = [item for item in self.items if item.key == key]
            assert run.metrics.get(key, []) == [(item.step, item.value) for item in every]
            assert sent.get(key, []) == line
            if every:
                assert list(zip(*run.series(key)[:2], strict=True)) == line
                self.check_parts(replay, key, every)
            if line:
                summary |= {key: line[-1][1], f"{key}.best": min(value for _, value in line)}
            assert columns.get(f"{key}.best") == summary.get(f"{key}.best")
            assert columns.get(f"{key}.last") == (summary.get(key) if len(line) < len(every) else None)
        assert (run.summary, run.parent) == (summary, self.parent)
        assert run._about.last_step == max((step for step, _ in self.line("a", "b")), default=None)
        rows = [(row["step"], row["n"]) for row in run.tables.get("rows", [])]
        assert (rows, sent.get("rows", [])) == (sorted(self.line("rows")), self.line("rows"))
        images = [(step, int(path.read_text())) for step, path in run.images.get("image", [])]
        assert images == sent.get("image", []) == self.line("image")

    def check_parts(self, replay, key, every):
        full = series.curve_parts(replay, key)
        reduced = series.curve_parts(replay, key, reduced=True)
        found = [(step, part.is_abandoned) for part in full for step in part.steps]
        assert found == [(item.step, item.is_abandoned) for item in every]
        assert len({part.attempt for part in full}) == len({item.attempt for item in every})
        outlines = [[(*p[:2], p.values.min(), p.values.max()) for p in parts] for parts in (full, reduced)]
        assert outlines[0] == outlines[1]


def delivered(folder):
    """What a first sync sends, and the columns that it leaves in a list of runs."""
    sent = {}
    columns = {}
    with contextlib.closing(lines.JournalReader(folder, pytest.fail)) as journal:
        feed = Feed(folder, journal, Cursor())
        found = list(feed.read())
        if feed.cursor.status == "running":
            found += feed.salvage_results(feed.cursor.offset)
    for _, record in (item for items in found for item in items):
        match record:
            case Point():
                sent.setdefault(record.key, []).append((record.step, record.value))
            case Rows():
                sent.setdefault(record.key, []).extend((row["step"], row["n"]) for row in record.rows)
            case Image():
                sent.setdefault(record.key, []).append((record.step, int(record.path.read_text())))
            case Annotation():
                columns |= record.summary
    return sent, {name: value for name, value in columns.items() if not math.isnan(value)}


def run_attempt(plan, model, attempt, events):
    storage = RunWriter(plan, 1, Warnings())
    try:
        storage.read_history()
        storage.add(DefinitionEntry("*", None, "min", 0.0))
        for round, (what, *args) in enumerate(events):
            if what == "log":
                keys = sorted(args[0])
                steps = sorted(args[1])
                values = args[2][: len(args[1])]
                storage.add_points(block(dict.fromkeys(keys, values), steps, (round, 0, 0)))
                model.items += [Item(k, *pair, attempt) for k in keys for pair in zip(steps, values)]  # noqa: B905
            elif what != "rewind":
                step = model.next_record_step(what, attempt) if args[0] is None else args[0]
                number = len(model.items)
                model.items.append(Item(what, step, number, attempt))
                rows = RowsEntry(what, args[0], [{"n": number}], 0.0)
                image = NewMedia(what, args[0], "image", [NewFile("a.png", b"%d" % number)], 0.0)
                storage.add(rows if what == "rows" else image)
            elif args[0] is not None:
                storage.add(RewindEntry(args[0], 0.0))
                for item in model.items:
                    item.is_abandoned |= item.attempt < attempt and item.step > args[0]
            storage.flush()
        storage.add(StepsWanted())
        earlier = Model([item for item in model.items if item.attempt < attempt])
        assert storage.take_next_steps()[-1].steps == {
            k: earlier.next_step(k) for k in "ab" if earlier.line(k)
        }
    finally:
        storage.close()


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(ATTEMPTS, min_size=3, max_size=6), st.integers(1, 5), st.sampled_from([1, 1500, 1 << 20]))
def test_any_history_of_resumes_rewinds_and_forks_reads_as_the_model_says(attempts, page, indexed_from):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "PAGE_POINTS", page)
        patch.setattr(point_store, "SEGMENT_POINTS", 50 * page)
        patch.setattr(index, "SMALLEST_JOURNAL", indexed_from)
        patch.setattr(index, "SMALLEST_UPDATE", indexed_from)
        root = Path(scratch)
        models = {"0": Model()}
        for attempt, (choice, fork_step, events, ending) in enumerate(attempts):
            name = str(choice % len(models))
            parent = None
            if attempt and fork_step is not None:
                steps = [step for step, _ in models[name].line("a", "b")]
                if not (steps and min(steps) <= fork_step <= max(steps)):
                    with pytest.raises(TrackerError, match="has no step"):
                        ForkParent(root / name, fork_step)
                    continue
                kept = [replace(i) for i in models[name].items if i.step <= fork_step and not i.is_abandoned]
                parent = ForkParent(root / name, fork_step)
                model = Model(kept, (name, fork_step))
                name = str(len(models))
                models[name] = model
            plan = RunPlan(root=root, run_id=name, parent=parent)
            run_attempt(plan, models[name], attempt, events)
            journal = root / name / JOURNAL
            if ending == "kill":
                journal.write_bytes(journal.read_bytes()[:-5])
            elif ending == "harm the index":
                harm(root / name, "flip", "segments", 0.1)
            models[name].check(root / name)
        for name, model in models.items():
            model.check(root / name)


def test_keys_with_steps_of_their_own_are_cut_by_time_in_a_fork_and_not_at_all_by_a_rewind():
    journal = Journal(Path("parent"))  # a step's time is its number
    journal.commit(block({"a": range(10), "time/x": range(10)}), block({"system/y": range(20)}))
    journal.start()
    journal.add(RewindEntry(6, 30.0))
    journal.commit(block({"a": [70]}, [7]))
    assert read_run("parent").summary == {"a": 70, "time/x": 9, "system/y": 19}
    assert series.abandoned_spans(Replay(journal.folder).advance()) == [(6, 9)]
    plan = RunPlan(root=Path.cwd(), run_id="f", parent=ForkParent(journal.folder, 3))
    RunWriter(plan, 1, Warnings()).close()
    assert read_run("f").metrics == {key: [(n, n) for n in range(4)] for key in ["a", "time/x", "system/y"]}
