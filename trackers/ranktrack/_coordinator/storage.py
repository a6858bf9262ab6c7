"""All that the coordinator knows of the run folder and the deliveries."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from ranktrack._coordinator.plan import RunPlan, continued, new_summary, open_run
from ranktrack._coordinator.recorder import Recorder
from ranktrack._delivery import outside_ids
from ranktrack._delivery.positions import DELIVERY
from ranktrack._delivery.uploads import Uploads, sync_command
from ranktrack._journal import files, ownership, summary
from ranktrack._journal.earlier import read_earlier
from ranktrack._journal.frozen_disk import call_unless_stuck
from ranktrack._journal.replay import Replay
from ranktrack._journal.writer import JournalWriter
from ranktrack._model.blocks import Block
from ranktrack._model.earlier import Earlier
from ranktrack._model.endings import Verdict
from ranktrack._model.entries import ArtifactEntry, ConsoleEntry, LabelsEntry, Logged, StepsWanted
from ranktrack._model.messages import NextSteps
from ranktrack._runtime import Warnings, say, start_thread, wait_until

_RESCUE_AFTER = 10.0
"""At the end, a folder that has not answered for this long is given up."""
CLOSE_WAIT = 2.0
_LONGEST_DISK_WAIT = 30.0
_MAX_GIVEN_BYTES = 32 << 20
_OVERHEAD = 500  # what an entry costs in memory beside its contents


class _System(NamedTuple):
    values: Mapping[str, float]
    at: float


class Storage:
    """Owns one attempt's recorder, journal writer and uploads, from `__init__` to `close` or `discard`.

    Any thread may call `store_file` and read the properties. The rest is for the coordinator's
    thread, and waits for the disk only to open or settle the run, and to read earlier attempts.
    """

    def __init__(self, plan: RunPlan, world_size: int, warn: Warnings) -> None:
        self.plan = plan
        self.expected_id: str | None = None
        """The id that a pending run will get, if that is known and not its own."""
        self.has_begun = False
        """Whether a pending run has seen the training begin: a key has reached its second step."""
        self._warn = warn
        self._made_root = not plan.root.exists()
        folder, before, run = open_run(plan, world_size)
        self._attempt = folder.size
        self._was_named = before.is_named if before else plan.parent is not None
        self._writer = JournalWriter(folder, run, warn)
        self._recorder = Recorder(self._writer, run)
        self._staging = files.Staging()
        self._rescue: threading.Thread | None = None
        self._has_ended = False

        self._given: list[Logged | Block | _System] | None = [] if plan.is_pending else None
        """All that it was given, for as long as it may yet be copied into another run."""
        self._given_bytes = 0
        self._first_steps: dict[str, float] = {}
        self._recorder.keeps_staged = plan.is_pending

        self._writer.start()
        self._place = self._writer.place
        self._uploads = Uploads(folder.path, self._attempt, warn, plan.cwd)
        self._delivered_to: set[str] = set()
        self._start_uploads()

    @property
    def run_id(self) -> str:
        return self.expected_id or self._recorder.run.id

    @property
    def is_pending(self) -> bool:
        return self.plan.is_pending

    @property
    def can_move(self) -> bool:
        """Whether it can still become a part of another run."""
        return self._given is not None

    @property
    def printed(self) -> list[ConsoleEntry]:
        """A pending run's console."""
        return [entry for entry in self._given or () if isinstance(entry, ConsoleEntry)]

    @property
    def folder(self) -> Path:
        """Where the run is now: it may have been moved."""
        return self._writer.place.path

    @property
    def urls(self) -> Mapping[str, str]:
        return self._uploads.urls

    @property
    def verdict(self) -> Verdict:
        return self._recorder.verdict

    @property
    def is_written(self) -> bool:
        """Whether all that was added is in the journal, or cannot be while the disk is full or frozen."""
        return not self._recorder.has_unwritten and self._writer.is_written

    def read_history(self) -> dict[str, int]:
        """Each key's next step after earlier attempts. Call it once, before anything is added."""
        return self._recorder.resume(Replay(self.folder).advance()) if self._attempt else {}

    def read_earlier(self, up_to_step: int | None) -> Earlier | None:
        """What the run held before this attempt."""
        return read_earlier(self.folder, up_to_step, stop=self._attempt) if self._was_named else None

    def name_of(self, metric: str) -> str:
        return self._recorder.name_of(metric)

    def take_answers(self) -> list[NextSteps]:
        """There are none while it is pending, since it may yet get earlier attempts."""
        return [] if self.is_pending else self._recorder.take_answers()

    def expect(self, plan: RunPlan) -> None:
        """Notes what a pending run is likely to become, so that a restart finds it after a kill."""
        self.expected_id = plan.run_id
        is_new = plan.folder == self.folder or not summary.is_run(plan.folder)
        if is_new and not plan.parent:
            config, old = plan.config, self._recorder.run
            new = replace(old, project=config.project, group=config.group, launch=asdict(plan.marks))
            self._recorder.relabel(new)

    def settle_in_place(self, plan: RunPlan) -> bool:
        """Takes the plan's labels, id and backends. Returns False if the plan needs another folder."""
        if plan.parent or (plan.folder != self.folder and not self._can_be_renamed(plan.folder)):
            return False
        old = self._recorder.run
        if self.is_pending:  # What `expect` has noted may not be the lowest rank's.
            old = replace(old, project=self.plan.config.project, group=self.plan.config.group)
        asked = new_summary(plan, plan.run_id, old.world_size)
        new = replace(continued(old, asked), stalled_since=old.stalled_since, outcome=old.outcome)
        if self.can_move:
            new = replace(new, id=plan.run_id, project=asked.project or old.project, backends=asked.backends)
        elif self._delivered_to:  # Having no project is a place on a backend too.
            new = replace(new, project=old.project)
        if asked.project not in (None, new.project) and not self._attempt:
            self._warn(
                f"the project {asked.project!r} was given after the backends had opened the run: it stays"
            )
        self._recorder.relabel(new)
        self._recorder.commit()
        self._writer.settle_at(plan.folder)
        self._wait_for_disk()
        if self.folder != plan.folder and not self._writer.is_frozen:  # Another job has just taken the id.
            self._recorder.relabel(old)
            return False
        self.plan = plan
        self.expected_id = None
        self._place = self._writer.place
        self._uploads.move_to(self.folder, is_old_frozen=False)
        self._start_uploads()
        if plan.is_named:
            self._stay()
        return True

    def relabel(self, name: str | None, tags: list[str] | None) -> None:
        """Gives the run another name, or other tags."""
        old = self._recorder.run
        new = replace(old, name=name or old.name, tags=old.tags if tags is None else tags)
        if new != old and not self._has_ended:
            self._recorder.relabel(new)
            self._recorder.commit()
            self._wait_for_disk()
            self._uploads.move_to(self.folder, is_old_frozen=False)

    def move_into(self, real: Storage) -> None:
        """Copies this run into `real`, and removes it once that has it on disk."""
        for given in self._given or ():
            if isinstance(given, Block):
                real.add_points(given)
            elif isinstance(given, _System):
                real.add_system(*given)
            else:
                real.add(given)
        real._staging, self._staging = self._staging, real._staging
        real.commit()
        real._wait_for_disk()
        # This entry tells those who follow the journal where the run has gone.
        self._writer.add(LabelsEntry(**asdict(real._recorder.run), time=time.time()))
        self._wait_for_disk()
        self.discard()

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        """Has `write` make a file or folder, and returns the `path` for its entry. May raise OSError."""
        writer, folder = self._writer, self.folder
        if not (writer.is_frozen or self.can_move):
            path = call_unless_stuck(
                lambda: files.store(folder, files.new_path(name), write), lambda: writer.is_frozen, self._warn
            )
            if not path.done():
                path.add_done_callback(
                    lambda late: None if late.exception() else files.delete(folder / late.result())
                )
            elif not isinstance(path.exception(), FileNotFoundError | NotADirectoryError):
                return path.result()
        # The folder is pending, frozen, or gone for the moment. The disk thread moves the file in.
        return self._staging.store_file(name, write)

    def add(self, entry: Logged) -> None:
        if not self._has_ended:
            self._recorder.add(entry)
            if self.can_move:
                self.has_begun |= isinstance(entry, StepsWanted)  # The rank holds its values until then.
                self._keep(entry, len(msgspec.msgpack.encode(entry)))

    def add_points(self, block: Block) -> None:
        if not self._has_ended:
            self._recorder.add_points(block)
            if self.can_move:
                self._note_steps(block)
                self._keep(block, block.values.nbytes)

    def add_system(self, values: Mapping[str, float], at: float | None = None) -> None:
        """One point for each `system/NAME`, at the next system step."""
        if values and not self._has_ended:
            at = at or time.time()
            self._recorder.add_system(values, at)
            if self.can_move:
                self._keep(_System(values, at), 100 * len(values))

    def set_left(self, is_left: bool) -> None:
        self._recorder.set_left(is_left)

    def set_world_size(self, size: int) -> None:
        self._recorder.set_world_size(size)

    def commit(self) -> None:
        """Hands what was added to the disk, and looks after the deliveries."""
        if not self._has_ended:
            self._recorder.commit()
        # Superseded artifacts are kept for the backends that only a later `sync` reaches.
        awaits_sync = not self._delivered_to >= set(self._recorder.run.backends)
        self._writer.commit(0 if awaits_sync or self.is_pending else self._uploads.have_artifacts_to)
        if self._place != (place := self._writer.place):
            self._place = place
            self._uploads.move_to(place.path, is_old_frozen=self._rescue is not None)
            self._start_uploads()
        self._uploads.poll()

    def end(self) -> None:
        """Writes the end entry. Whatever is added after this is ignored."""
        if not self._has_ended:
            self._has_ended = True
            self._recorder.end()
            if self._writer.is_in_memory:
                self._move_to_a_copy("has no room")
            self._uploads.hurry()
            self.commit()

    def poll_end(self, seconds_left: float) -> bool:
        """Returns whether there is nothing more to wait for, or no more time."""
        self._rescue_if_stalled(min(_RESCUE_AFTER, seconds_left))
        writer = self._writer
        is_stored = writer.has_ended and not self._is_rescuing  # first: `commit` must see the final place
        self._uploads.watch_time(seconds_left)
        self.commit()
        return seconds_left <= 0 or (is_stored and self._uploads.have_ended)

    def close(self) -> None:
        """Ends the run if `end` has not, and lets go of everything within a few seconds."""
        with self._warn.on_error("ending the run"):
            self.end()
        with self._warn.on_error("ending the run"):
            wait_until(lambda: self._writer.has_ended or self._writer.is_frozen, CLOSE_WAIT)
            self._rescue_if_stalled(0)
            wait_until(lambda: not self._is_rescuing, CLOSE_WAIT)
            self.commit()
        with self._warn.on_error("ending the deliveries"):
            self._uploads.close()
        if self._writer.close(CLOSE_WAIT):
            self._staging.close()
        if not self._writer.has_ended:
            self._warn(f"{self.folder} does not answer, so the end of the run is not stored")
        elif self.plan.mode == "offline":
            to = "" if self._recorder.run.backends else "BACKEND"
            say(f"the run is offline. To deliver it: {sync_command(self.folder, to)}")

    def discard(self) -> None:
        """Removes a pending run, in place of `close`."""
        self._has_ended = True
        is_gone = self._writer.close(CLOSE_WAIT, discard=True)
        self._staging.close()
        if is_gone:
            # The script may count on a folder whose name it knows, even if that is still empty.
            if not self._has_users_name:
                ownership.remove_if_empty(self.folder)
            if self._made_root:
                ownership.remove_if_empty(self.plan.root)

    @property
    def _has_users_name(self) -> bool:
        return self.plan.is_id_given and self.folder == self.plan.folder

    def _can_be_renamed(self, path: Path) -> bool:
        """A folder whose name the user has given may hold the script's files, which must stay there."""
        return self.can_move and not self._has_users_name and not os.path.lexists(path)

    def _keep(self, given: Logged | Block | _System, size: int) -> None:
        assert self._given is not None
        self._given.append(given)
        self._given_bytes += size + _OVERHEAD
        is_full = self._given_bytes > _MAX_GIVEN_BYTES
        self.has_begun |= is_full
        # A file would have to stay in the staging folder too, and it may be large.
        if not self.is_pending and (is_full or isinstance(given, ArtifactEntry)):
            self._stay()

    def _stay(self) -> None:
        """From now on, it is this run for good."""
        self._given = None
        self._recorder.keeps_staged = False

    def _note_steps(self, block: Block) -> None:
        if not self.has_begun and block.values.size:
            firsts = {self._first_steps.setdefault(key, block.steps[0]) for key in block.keys}
            self.has_begun = firsts != {block.steps[-1]}

    def _wait_for_disk(self) -> None:
        self._writer.commit(0)
        wait_until(lambda: self._writer.has_caught_up or self._writer.is_frozen, _LONGEST_DISK_WAIT)

    def _start_uploads(self) -> None:
        plan = self.plan
        if plan.is_pending or self._writer.is_in_memory:
            return
        for name in plan.config.backends or ():
            if name in self._delivered_to:
                continue
            outside_ids.claim_variable(self.folder, name)
            if plan.mode == "online":
                self._delivered_to.add(name)
                self._stay()
                options = plan.config.options.get(name, {})
                self._uploads.start(name, plan.instances.get(name), options, plan.finish_timeout)

    @property
    def _is_rescuing(self) -> bool:
        return self._rescue is not None and self._rescue.is_alive()

    def _rescue_if_stalled(self, patience: float) -> None:
        if not (self._rescue or self._writer.has_ended) and self._writer.stalled_for > max(patience, 1):
            self._rescue = start_thread("rescue", lambda: self._move_to_a_copy("does not answer"), self._warn)

    def _move_to_a_copy(self, why: str) -> None:
        frozen = self.folder
        try:
            self._writer = self._writer.rescue([files.FILES, DELIVERY, *self._delivered_to])
        except OSError as error:
            self._warn(f"{frozen} {why}, and no copy of the run can be made: {error}")
        else:
            self._warn(
                f"{frozen} {why}, and lacks the end of the run. The whole run is in "
                f"{self.folder}: keep that folder in its place, and sync or resume only that one"
            )
