"""Whatever a backend refuses and however often `sync` is stopped, each record arrives once in the end."""

import random
from pathlib import Path

import pytest

from ranktrack import make_tracker
from ranktrack._delivery.reports import UploaderControl
from ranktrack._model.backend import Incompatible, KindRefused
from ranktrack.testing import MemoryBackend
from tests.delivery.syncing import sync_to

ATTEMPTS, STEPS = 3, 12


class Moody(MemoryBackend):
    points_per_write = 3

    def __init__(self, seed):
        super().__init__()
        self.random, self.is_moody = random.Random(seed), True

    def sync(self, folder, window):
        self._control = UploaderControl(is_sync=True)
        options = {"mean_over_steps": window}
        return sync_to(lambda: self, "moody", folder=folder, options=options, control=self._control)

    def write(self, records):
        luck = self.random.random() if self.is_moody else 1
        if luck < 0.3:
            raise self.random.choice([KindRefused, Incompatible, *[ValueError] * 4])("no")
        if luck < 0.35:
            self._control.stop()
        super().write(records)


def journals():
    """The run's journal as it grows. The second attempt's writer has died."""
    journal = Path("runs/r/journal.jsonl")
    for attempt in range(ATTEMPTS):
        with make_tracker(run_id="r") as tracker:
            for step in range(attempt * STEPS, (attempt + 1) * STEPS):
                tracker.log_metrics({"a": step, "b": step}, step)
                if step % 4 == 0:
                    print(step)
                    tracker.log_params({"step": step})
                    tracker.log_text("step", str(step))
                    tracker.flush()
        if attempt == 1:
            journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))
        yield journal.read_bytes()


@pytest.mark.slow
def test_each_step_is_in_one_mean_and_the_latest_values_win():
    folder, stages, steps = Path("runs/r").absolute(), list(journals()), range(ATTEMPTS * STEPS)
    for seed in range(24):
        backend = Moody(seed)
        windows = [1, 2, 5] if seed % 2 else [1]
        for stage in stages:
            (folder / "journal.jsonl").write_bytes(stage)
            for _ in range(2):
                backend.sync(folder, backend.random.choice(windows))
        backend.is_moody = False
        assert backend.sync(folder, backend.random.choice(windows)), seed
        for key in "ab":
            covered = [
                s for last, mean in backend.metrics[key] for s in range(round(2 * mean - last), last + 1)
            ]
            assert sorted(covered) == list(steps), seed
        assert sorted(map(int, backend.console.split())) == list(steps[::4]), seed
        assert (backend.params, backend.texts["step"], backend.status) == ({"step": 32}, "32", "finished"), (
            seed
        )
