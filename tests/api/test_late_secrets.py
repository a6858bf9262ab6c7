"""A made-up secret that becomes known late, or on another rank, ends up masked in the run folder."""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest

from ranktrack import make_tracker, read_run, search_runs
from ranktrack._journal import lines, masking
from ranktrack._journal.read import index
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.write import scrubber
from ranktrack._model.entries import ConsoleEntry, ParamsEntry
from ranktrack._model.secrets import KnownSecrets, process_masker
from tests.support.jobs import until
from tests.support.runs import the_run
from tests.support.secrets import HIDDEN, K, holding, log_everywhere, set_briefly

pytestmark = pytest.mark.slow


def test_every_way_of_learning_a_secret_masks_what_was_printed_before_and_after(monkeypatch):
    from dotenv import load_dotenv

    keys = [f"{K}{number}" for number in range(7)]
    Path(".env").write_text(f"MY_API_KEY={keys[0]}\n")
    monkeypatch.setenv("MY_API_KEY", "")
    with make_tracker() as tracker:
        print(*keys)
        tracker.flush()
        load_dotenv(".env", override=True)
        set_briefly(keys[1])
        os.putenv("OTHER_PASSWORD", keys[2])
        os.unsetenv("OTHER_PASSWORD")
        os.environb[b"DATABASE_URL"] = f"postgres://me:{keys[3]}@db/runs".encode()
        del os.environ["DATABASE_URL"]
        tracker.log_params({"judge": {"api_key": keys[4]}})
        monkeypatch.setattr(sys, "argv", ["train.py", "--hub-token", keys[5]])
        process_masker.remember([f"{keys[6]}\n", None])
        until(lambda: holding(K) == [])
        print(*keys)
    assert the_run().console == " ".join([HIDDEN + "*"] * 7) + "\n" + " ".join(["***"] * 7) + "\n"
    assert pickle.loads(pickle.dumps(os.putenv)) is os.putenv


def test_all_that_was_stored_is_masked_while_the_run_is_live_and_in_earlier_attempts(capfd):
    with pytest.raises(ValueError, match=K), make_tracker(run_id="a") as tracker:
        log_everywhere(tracker)
        raise ValueError(K)
    with make_tracker(run_id="a", name=f"n-{K}", group=K, tags=[K]) as tracker:
        log_everywhere(tracker)
        tracker.log_text("long", "x" * index.SMALLEST_JOURNAL)
        tracker.flush()
        before = read_run("runs/a")
        search_runs()
        follower = Replay(tracker.run_dir).advance()
        Path("runs/a/stalls.jsonl").write_text("\n" + json.dumps({"text": f"é {K}"}, ensure_ascii=False))
        Path("runs/a/mine.txt").write_text(K)
        assert {"state", "synopsis", "run.json", "journal.jsonl", "page.txt"} <= set(holding(K))
        set_briefly(K)
        until(lambda: holding(K) == ["mine.txt"])
        tracker.log_text("long", "y" * index.SMALLEST_JOURNAL)
        tracker.flush()
        follower.advance()  # It still has the old texts, and must not save them.
        assert holding(K) == ["mine.txt"]
        tracker.log_metrics({"loss": 3})
    run = read_run("runs/a")
    assert holding(K) == ["mine.txt"]
    assert (run.name, run.group, run.tags, run.notes) == ("n-***", "***", ("***",), "see ***")
    assert run.params == {"url": "x/***", "***": ["***", 1.5]}
    assert run.texts["of ***"] == "é ***"
    assert [row["***"] for row in run.tables["t"]] == ['{"content": "***"}'] * 2
    assert run.summary["best"] == "***"
    assert [value for _, value in run.metrics["loss"]] == [1, 1, 3]
    assert before.metrics["loss"] == run.metrics["loss"][:2]
    assert f"é {HIDDEN} é\n" in run.console
    assert f"ValueError: {HIDDEN}\n" in run.console
    assert run.artifacts["page-***.txt"].read_text() == "key ***\n"
    assert (run.artifacts["folder"] / "***" / "page.txt").read_text() == "key ***\n"
    assert Path(f"page-{K}.txt").read_text() == f"key {K}\n"
    assert "damaged" not in capfd.readouterr().err


def test_a_secret_is_masked_in_the_spellings_that_programs_give_it():
    secret = "pä\\ss'w\"o<rd/1 2"
    key = f"-----BEGIN KEY-----\n{K}\n-----END KEY-----"
    with make_tracker() as tracker:
        print(secret, [secret], json.dumps(secret), key)
        tracker.log_table("t", [{"chat": {"content": secret}}])
        tracker.log_artifact(f"/data/{secret}", "data", copy=False)
        tracker.flush()
        size = len(the_run().console.encode())
        tracker.log_params({"password": secret, "signing_key": key})
    assert holding("ss'w") == holding("rd/1") == holding(K) == []
    assert len(the_run().console.encode()) == size
    assert the_run().references == {"data": "file:///data/***"}


def test_a_long_journal_is_masked_in_slices_and_finish_waits_for_that(monkeypatch):
    monkeypatch.setattr(scrubber, "_CHUNK", 64)
    monkeypatch.setattr(scrubber, "_SLICE", 0.001)
    with make_tracker() as tracker:
        for step in range(200):
            tracker.log_text(f"t{step}", K)
        tracker.flush()
        set_briefly(K)
    assert the_run().texts == {f"t{step}": "***" for step in range(200)}


def test_masking_keeps_apart_equal_names_and_leaves_damage_and_our_own_fields_alone():
    with make_tracker(run_id="finished", params={f"{K}a": 1, f"{K}b": 2}) as tracker:
        tracker.flush()
        process_masker.remember([f"{K}a", f"{K}b", "finished"])
    run = the_run()
    assert (run.id, run.status, run.params) == ("finished", "finished", {"***": 1, "***#2": 2})
    damaged = lines.encode(ConsoleEntry("stdout", f"{K} 1\n", 0)).replace(b" 1", b" 2")
    assert masking.mask_lines(damaged, KnownSecrets([K])) == damaged.replace(K.encode(), HIDDEN.encode())
    line = lines.encode(ParamsEntry({"a": "\udc80" + K}, 0))
    assert len(masking.mask_lines(line, KnownSecrets([K]))) == len(line)


def test_a_writer_killed_in_the_middle_of_a_line_costs_nothing(jobs):
    script = f"""
        import os, signal, time, ranktrack
        tracker = ranktrack.make_tracker(run_id="a")
        tracker.log_text("note", "a {K} b")
        tracker.flush()
        write = os.pwrite

        def write_half(file, data, offset):
            if b"a *** b" in bytes(data):
                write(file, data[:40], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            return write(file, data, offset)

        os.pwrite = write_half
        os.environ["MY_API_KEY"] = "{K}"
        time.sleep(60)
    """
    assert jobs.python(script, check=False).returncode == -9
    assert holding(K) == ["journal.jsonl"]
    assert the_run().texts == {"note": "a *** b"}
    make_tracker(run_id="a").finish()  # It does not know the secret.
    assert (holding(K), lines.announced_lines(Path("runs/a"))) == ([], {})
    assert the_run().texts == {"note": "a *** b"}


@pytest.mark.parametrize("store", ["file", "tcp"])
def test_another_ranks_secret_is_masked_and_cannot_be_read_in_the_store(ranks, store):
    def work(rank):
        import torch.distributed as dist

        from ranktrack._transport import store as connection

        if store == "file":
            dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=2)
        stored = []
        forward = connection._Client.__getattr__

        def spy(client, method):
            return lambda *arguments: stored.append(repr(arguments)) or forward(client, method)(*arguments)

        connection._Client.__getattr__ = spy
        with make_tracker() as tracker:
            if store == "file" or rank == 0:
                print(rank, K)
            tracker.flush()
            dist.barrier()
            if rank == 1:
                set_briefly(K)
                print("again", K)
                Path("log.txt").write_text(f"{K}\r\n")
                tracker.log_artifact("log.txt", any_rank=True)
                tracker.flush()
            dist.barrier()
            on_disk = Path("store").read_bytes() if store == "file" else b""
            dist.barrier()
        return K in "".join(stored) or K.encode() in on_disk

    assert ranks(work, backend="gloo" if store == "tcp" else None) == [False, False]
    assert holding(K) == []
    assert f"0 {HIDDEN}\n" in the_run().console
    assert "[rank 1] again ***\n" in the_run().console
    assert the_run().artifacts["log.txt"].read_bytes() == b"***\r\n"
