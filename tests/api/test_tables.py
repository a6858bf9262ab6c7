"""`log_table` takes rows in many forms, keeps their cells, and bounds the memory of those that wait."""

import datetime
import enum
import json
import math
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

from ranktrack import Rows, TrackerError, make_tracker
from ranktrack._model import cells
from ranktrack._runtime import timeouts
from ranktrack._worker import record_queue
from tests.support.collector import Collector
from tests.support.jobs import free_port, until
from tests.support.runs import the_run

COLUMNS = {"text": ["a", "b"], "reward": [0.5, 1.5], "length": [3, 4], "done": [True, False]}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def stored(rows):
    with make_tracker() as tracker:
        tracker.log_table("t", rows)
    return [{name: row[name] for name in list(row)[2:]} for row in the_run().tables["t"]]


@pytest.mark.parametrize(
    "table",
    [
        ROWS,
        iter(ROWS),
        COLUMNS,
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).set_index("text"),
        pa.table(COLUMNS),
        {name: np.array(values) for name, values in COLUMNS.items()},
        COLUMNS
        | {"reward": torch.tensor([[0.5], [1.5]], requires_grad=True), "length": torch.tensor([3, 4])},
        [
            row | {"reward": torch.tensor([row["reward"]]).bfloat16(), "text": np.str_(row["text"])}
            for row in ROWS
        ],
    ],
)
def test_every_form_of_a_table_gives_the_same_rows(table):
    assert repr(stored(table)) == repr(ROWS)


def test_cells_keep_their_values_and_the_journal_stays_strict_json():
    text = '<b>\x1b[2J=1+1\n"é\U0001f600'
    row = {
        "odd": [math.nan, -math.inf, None, "nan", [1]],
        "text": text,
        "broken": "\ud800",
        "huge": 2**70,
        "ids": torch.arange(3),
        "chat": [{"role": "user", "content": "é"}],
        "when": datetime.date(2020, 1, 2),
        "missing": pd.NA,
        "split": enum.Enum("Split", "TRAIN").TRAIN,
        "step": 7,
        0: Path("a/b"),
    }
    assert repr(stored([row])) == repr(
        [
            {
                "odd": [math.nan, -math.inf, None, "nan", [1]],
                "text": text,
                "broken": "\\ud800",
                "huge": str(2**70),
                "ids": [0, 1, 2],
                "chat": '[{"role": "user", "content": "é"}]',
                "when": "2020-01-02",
                "missing": None,
                "split": "TRAIN",
                "step_": 7,
                "0": "a/b",
            }
        ]
    )
    for line in (the_run().dir / "journal.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_a_single_value_among_columns_is_repeated():
    assert stored({"epoch": 3, "text": ["a", "b"]}) == [{"epoch": 3, "text": "a"}, {"epoch": 3, "text": "b"}]


def test_later_changes_to_what_was_passed_do_not_reach_the_table():
    rows = [{"list": [[1]], "tensor": torch.zeros(2), "array": np.zeros(())}, {"plain": 1}]
    with make_tracker() as tracker:
        tracker.log_table("t", rows, 0)
        rows[0]["list"][0].append(2)
        rows[0]["tensor"] += 1
        rows[0]["array"] += 1
        rows.pop()["plain"] = 2
    assert the_run().tables["t"] == [
        {"step": 0, "rank": 0, "list": [[1]], "tensor": [0, 0], "array": 0},
        {"step": 0, "rank": 0, "plain": 1},
    ]


def test_secrets_are_masked_by_column_and_in_text_but_words_stay(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    row = {
        "api_key": "abc",
        "reply": f"use hf_{'a' * 34} or from-the-environment",
        "list": ["from-the-environment"],
        "tool": {"password": "abc"},
        "token": "the",
        "tokens": ["the", "end"],
    }
    masked = {"api_key": "***", "reply": "use *** or ***", "list": ["***"], "tool": '{"password": "***"}'}
    assert stored([row]) == [row | masked]


@pytest.mark.parametrize("mode", ["online", "disabled"])
@pytest.mark.parametrize(
    ("rows", "cure"),
    [
        ("text", "list of mappings"),
        (None, "list of mappings"),
        ([[1, 2]], "list of mappings"),
        ({"a": [1], "b": [1, 2]}, "equally long"),
        ([{"a": object()}], "pass a number"),
        ([{"a": 1j}], "pass a number"),
        ([{"a": np.zeros(1_000_001)}], "limit is 1,000,000"),
        ([dict.fromkeys(range(1001))], "limit is 1,000"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "rename"),
    ],
)
def test_bad_rows_name_the_table_and_the_cure(mode, rows, cure):
    with make_tracker(mode=mode) as tracker, pytest.raises(TrackerError, match=f"the table 't'.*{cure}"):
        tracker.log_table("t", rows)


def test_past_the_limits_text_is_cut_and_no_row_is_dropped(monkeypatch):
    monkeypatch.setattr(cells, "MAX_CELL_LENGTH", 100)
    monkeypatch.setattr(record_queue, "MAX_BYTES", 50_000)
    kept = stored([{"text": "x" * 1000}] * 100)
    assert len(kept) == 100
    assert kept[0]["text"].endswith("[cut from 1000 characters]")


def test_rows_are_dropped_and_counted_only_while_nothing_takes_them(monkeypatch, capsys):
    def stuck(name, cell, masker):
        is_free.wait(60)
        return original(name, cell, masker)

    is_free = threading.Event()
    original = cells.stored
    monkeypatch.setattr(cells, "stored", stuck)
    monkeypatch.setattr(record_queue, "MAX_BYTES", 50_000)
    monkeypatch.setattr(timeouts, "WORKER_QUEUE_STUCK", 0.1)
    with make_tracker() as tracker:
        for _ in range(3):
            tracker.log_table("t", [{"text": "x" * 1000}] * 100)
        is_free.set()
    assert len(the_run().tables["t"]) == 100
    assert "dropped 200 rows of 't' in all" in capsys.readouterr().err


def test_the_tokens_of_a_text_stay_and_those_of_a_service_do_not():
    logprobs = [{"token": token, "logprob": -0.1} for token in ("Hello", "Ġinternationalization", "=" * 32)]
    kept = {
        "pred_token": "▁something",
        "top_token": "Ġlanguage",
        "target token": "international",
        "tokens": ["Ġmy", "Ġsecret", "Ġlanguage", "password", ":", "password", " is", "-token", "123"],
    }
    masked = {"hf_token": "international", "api_token": "▁something", "my_token": "abc123def456gh"}
    assert stored([kept | masked | {"logprobs": logprobs, "hub": {"token": "Hello"}}]) == [
        kept
        | dict.fromkeys(masked, "***")
        | {"logprobs": json.dumps(logprobs, ensure_ascii=False), "hub": '{"token": "***"}'}
    ]


def test_pairs_in_lists_are_masked_as_in_params():
    def row(secret):
        return {
            "args": ["--lr", 0.1, "--api-key", secret, f"wandb.key={secret}"],
            "headers": [["Authorization", secret], ["Accept", "text/plain"]],
            "job": {"cmd": ["--password", secret], "env": [{"name": "HF_TOKEN", "value": secret}]},
        }

    assert stored([row("hunter2hunter2")]) == [row("***") | {"job": json.dumps(row("***")["job"])}]


def test_a_column_has_one_name_whatever_comes_with_it():
    with make_tracker() as tracker:
        for row in ({"step": 1, "step_": 2}, {"step_": 2, "step": 1}, {"step_": 2}):
            tracker.log_table("t", [row], 0)
    found = [(row.get("step_"), row["step__"]) for row in the_run().tables["t"]]
    assert found == [(1, 2), (1, 2), (None, 2)]


def test_nanoseconds_and_huge_integers_become_text():
    times = np.array(["2026-01-01", "NaT"], "datetime64[ns]")
    text = "2026-01-01T00:00:00.000000000"
    table = {
        "time": times,
        "cell": [times, times[:1]],
        "took": np.array([5, 6], "timedelta64[ns]"),
        "huge": [10**5000, {"a": 10**5000}],
    }
    digits = "1" + "0" * 5000
    assert stored(table) == [
        {"time": text, "cell": [text, None], "took": "5 nanoseconds", "huge": digits},
        {"time": None, "cell": text, "took": "6 nanoseconds", "huge": f'{{"a": "{digits}"}}'},
    ]


def test_a_resumed_key_goes_on_after_its_highest_step():
    for steps in ([99, 0], [None]):
        with make_tracker(run_id="r") as tracker:
            for step in steps:
                tracker.log_table("t", [{"a": 1}], step)
                tracker.log_image("i", np.zeros((1, 1)), step)
    assert [row["step"] for row in the_run().tables["t"]] == [0, 99, 100]
    assert sorted(step for step, _ in the_run().images["i"]) == [0, 99, 100]


def test_a_flush_waits_for_all_slices_of_a_call_which_share_one_step(monkeypatch):
    monkeypatch.setattr(timeouts, "WORKER_FLUSH", 60)
    with make_tracker() as tracker:
        for _ in range(2):
            tracker.log_table("t", [{"n": n, "text": "x" * 10_000} for n in range(300)])
        tracker.flush()
        assert tracker._worker.records.size == 0
    found = [(row["step"], row["n"]) for row in the_run().tables["t"]]
    assert found == [(step, n) for step in range(2) for n in range(300)]
    assert "has_more" not in (the_run().dir / "journal.jsonl").read_text()


@pytest.mark.slow
def test_nothing_waits_behind_rows_and_those_that_are_given_up_are_counted(monkeypatch, capsys):
    def slowly(name, cell, masker):
        if name == "slow":
            time.sleep(0.02)
        return original(name, cell, masker)

    original = cells.stored
    monkeypatch.setattr(cells, "stored", slowly)
    monkeypatch.setattr(record_queue, "_SLICE_BYTES", 1)
    monkeypatch.setattr(timeouts, "SHUTDOWN_LIMIT_AFTER_SIGNAL", 1)
    monkeypatch.setattr(timeouts, "SHUTDOWN_LAST_ROWS", 0)
    with make_tracker() as tracker:
        tracker.log_table("t", [{"slow": 1}] * 50_000)
        until(lambda: the_run().tables)
        tracker.log_metrics({"loss": 1})
        tracker.annotate(summary={"score": 2})
        until(lambda: the_run().summary == {"loss": 1, "score": 2})
        tracker.finish("failed")
    assert the_run().status == "failed"
    assert f"could store {50_000 - len(the_run().tables['t']):,} rows of 't'" in capsys.readouterr().err


def test_steps_and_offsets_go_on_after_a_resume_and_long_tables_come_in_pieces():
    backend = Collector()
    for _ in range(2):
        with make_tracker(backend, run_id="r") as tracker:
            tracker.log_table("t", [{"text": "x" * 400_000}] * 4)
            tracker.log_table("t", [])
            tracker.log_table("t", [{"text": "y"}])
    assert [(rows.offset, len(rows.rows)) for rows in backend.of(Rows)] == [(n, 1) for n in range(10)]
    assert [row for rows in backend.of(Rows) for row in rows.rows] == the_run().tables["t"]
    assert [row["step"] for row in the_run().tables["t"]] == [0, 0, 0, 0, 2, 3, 3, 3, 3, 5]
    assert (the_run().dir / "index/state").stat().st_size < 10_000


@pytest.mark.slow
def test_any_rank_may_log_or_not_even_before_the_group_exists(ranks):
    port = free_port()

    def work(rank):
        with make_tracker() as tracker:
            tracker.log_table("t", [{"early": rank}])
            tracker.log_histogram("h", [rank])
            tracker.log_image("own", np.full((1, 1), rank), any_rank=True, caption=rank)
            tracker.log_image("first", np.full((1, 1), rank))
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
            tracker.log_table("t", [{"n": n} for n in range(rank)])
            if rank == 2:
                tracker.log_table("own", {"a": 1}, 9)

    ranks(work, 3, backend=None)
    run = the_run()
    assert [tuple(row.values()) for row in run.tables["t"]] == [
        *[(0, 0, 0), (0, 1, 1), (0, 2, 2)],
        *[(1, 1, 0), (1, 2, 0), (1, 2, 1)],
    ]
    assert run.tables["own"] == [{"step": 9, "rank": 2, "a": 1}]
    assert [(step, found.count, found.sum) for step, found in run.histograms["h"]] == [(0, 3, 3)]
    assert {key: [step for step, _ in found] for key, found in run.images.items()} == {
        "own": [0, 0, 0],
        "first": [0],
    }


@pytest.mark.slow
def test_rows_histograms_and_best_values_survive_a_kill_and_reach_a_backend(ranks):
    def work(rank):
        tracker = make_tracker(run_id="r")
        tracker.define_metric("acc", best="max")
        tracker.log_metrics({"acc": rank})
        tracker.log_table("t", [{"a": rank}])
        tracker.log_histogram("h", [rank])
        if rank == 0:
            until(lambda: [h.count for _, h in the_run().histograms.get("h", ())] == [2])
            until(lambda: the_run().summary.get("acc") == 0.5)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    assert -signal.SIGKILL in ranks.start(work).exit_codes()
    assert (len(the_run().tables["t"]), the_run().summary["acc.best"]) == (2, 0.5)
    backend = Collector()
    make_tracker(backend, run_id="r").finish()
    assert [record.histogram.count for record in backend.records if hasattr(record, "histogram")] == [2]
    assert {record.summary["acc.best"] for record in backend.records if hasattr(record, "summary")} == {0.5}
