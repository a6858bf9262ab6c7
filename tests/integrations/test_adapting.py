"""What the adapters have in common."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ranktrack import TrackerError, make_tracker
from ranktrack_integrations._adapters import needs, scalars
from ranktrack_integrations._adapters.checkpoints import SavedFiles, checked_choice
from tests.integrations.common import only_run
from tests.support.runs import versions

INSTALLS = {
    "accelerate": "accelerate",
    "ddpw": "ddpw",
    "deepspeed": "deepspeed",
    "dmlcloud": "dmlcloud",
    "lightning": "lightning",
    "ppe": "pytorch-pfn-extras",
    "transformers": "'transformers[torch]'",
}


@pytest.mark.slow
def test_the_package_needs_no_framework_and_each_adapter_says_how_to_install_its_own():
    script = f"""
import importlib, sys
sys.modules.update(dict.fromkeys([*{list(INSTALLS)}, "pytorch_pfn_extras"]))  # They seem not to be installed.
import ranktrack_integrations.mnist
for name in {list(INSTALLS)}:
    try:
        importlib.import_module("ranktrack_integrations." + name)
    except ImportError as error:
        print(str(error).partition("pip install ")[2])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.splitlines() == list(INSTALLS.values())


def test_a_framework_that_lacks_a_dependency_is_not_called_missing():
    with pytest.raises(ModuleNotFoundError, match="No module named 'absent'"), needs("lightning"):
        import absent  # noqa: F401


def test_what_is_not_one_number_is_skipped_with_a_warning():
    numbers = {"a": 1, "b": np.float32(2), "c": torch.tensor([3.0]), "d": {"e": torch.tensor(4)}}
    with pytest.warns(UserWarning, match="skips") as caught:
        others = {"text": np.str_("hi"), "row": torch.ones(2), "list": [1], "complex": torch.tensor(1j)}
        found = scalars({**numbers, "none": None, **others})
    assert {key: float(value) for key, value in found.items()} == {"a": 1, "b": 2, "c": 3, "d/e": 4}
    assert len(caught) == 4


@pytest.mark.slow
def test_only_files_saved_during_the_run_are_logged(tmp_path):
    (tmp_path / "out/snapshot_2").mkdir(parents=True)
    (tmp_path / "out/snapshot_old").write_text("an earlier run's")
    with make_tracker(dir="out") as tracker:  # Its own copies then lie in the watched folder.
        files = SavedFiles(tracker, "out", "snapshot*")
        for text in ("first", "the second"):
            for name in ("snapshot_1", "snapshot_2/shard", "log"):
                (tmp_path / "out" / name).write_text(text)
            files.log_new()
    stored = {name: path.read_text() for name, path in only_run(folder="out").artifacts.items()}
    assert stored == {"snapshot_1": "the second", "snapshot_2/shard": "the second"}


def test_a_saved_file_is_the_best_if_its_name_says_so():
    with make_tracker() as tracker:
        files = SavedFiles(tracker, ".", "*.pt")
        Path("model_best.pt").touch()
        Path("asbestos.pt").touch()
        files.log_new(7)
    assert [versions(only_run(), name) for name in ("model_best.pt", "asbestos.pt")] == [
        [(7, "best")],
        [(7,)],
    ]


@pytest.mark.parametrize("pattern", ["snapshot*", "**/snapshot*"])
@pytest.mark.parametrize("rotated", ["old", "snapshot_1/old"])
def test_a_folder_that_vanishes_during_the_search_hides_no_checkpoint(monkeypatch, rotated, pattern):
    scandir = os.scandir

    def too_late(path):
        if not isinstance(path, int) and Path(path) == Path("out", rotated):
            Path(path).rmdir()
        return scandir(path)

    with make_tracker() as tracker:
        files = SavedFiles(tracker, "out", pattern)
        for folder in (rotated, "snapshot_1/new", "z/snapshot_2"):
            Path("out", folder).mkdir(parents=True)
        for name in ("snapshot_1/new/shard", "z/snapshot_2/shard"):
            Path("out", name).write_text(name)
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", too_late)
            files.log_new()
    assert not Path("out", rotated).exists()
    assert only_run().artifacts.keys() == {"snapshot_1/new/shard", "z/snapshot_2/shard"}


def test_a_misspelt_choice_of_checkpoints_is_refused():
    with pytest.raises(TrackerError, match="choose from True, False, 'reference'"):
        checked_choice("references")
