"""What every backend does alike."""

import math
import shutil
import sys

import PIL.Image
import pytest

from ranktrack._model.records import Artifact, Image, Params, Point, Text
from ranktrack.testing import MemoryBackend, Stored, check_backend
from tests.backends.places import LOCAL, NOW, ONLINE, at, points


def test_the_memory_backend_passes_the_contract():
    memory = MemoryBackend()
    check_backend(lambda: memory, lambda info: memory)
    assert all(vars(memory)[field] for field in vars(Stored()))


def test_the_contract_names_what_a_backend_loses():
    class DropsRepeatedSteps(MemoryBackend):
        def close(self, status):
            super().close(status)
            self.metrics = {key: list(dict(series).items()) for key, series in self.metrics.items()}

    lossy = DropsRepeatedSteps()
    with pytest.raises(AssertionError, match="metrics of the failed run"):
        check_backend(lambda: lossy, lambda info: lossy)
    lossy = DropsRepeatedSteps()
    check_backend(lambda: lossy, lambda info: lossy, skip=["metrics"])


@pytest.mark.slow
@at(*LOCAL, *ONLINE, "mlflow-hosted")
def test_each_backend_passes_the_contract(place):
    options = {"log_dir": place.folder} if place.name == "tensorboard" else {}
    check_backend(place.make, lambda info: place.run, options=options)
    assert place.run.finding_tags == ["finding:nonfinite"]
    assert place.run.alerts == (["NaN\n  on rank 1"] if place.name == "wandb" else [])


@pytest.mark.slow
@at(*LOCAL, *ONLINE)
def test_awkward_names_are_all_kept_apart_and_inside_the_run(place, tmp_path):
    keys = ["recall@5", "recall#5", "recall_5", "step", "_step", "a//b", "/a", "../up", "-x-", "x", "*", " "]
    keys += ["k" * 1023 + "1", "k" * 1023 + "2", "λ/損失", "a\nb", "x/text_summary"]
    files = ["console.log", "images", "a b/c#d%2e.pt", "é" * 120 + ".pt", "x" * 200 + "1", "x" * 200 + "2"]
    media = ["../../up", "/abs", "é@1", "step"]
    PIL.Image.new("L", (2, 2)).save(tmp_path / "black.png")
    for number in range(len(files)):
        (tmp_path / f"{number}.bin").write_text(str(number))
    place.deliver(
        [Point(key=key, step=0, value=float(number), time=NOW) for number, key in enumerate(keys)],
        [Params(values={key: number for number, key in enumerate(keys)}, time=NOW)],
        *([Artifact(name=name, path=tmp_path / f"{n}.bin", time=NOW)] for n, name in enumerate(files)),
        *([Image(key=key, step=0, path=tmp_path / "black.png", time=NOW)] for key in media),
        *([Text(name=name, text=name, time=NOW)] for name in media),
        [Text(name="empty", text="", time=NOW)],
        id="job 7/a:'b'",
        project="vision/cifar#10",
        name="n" * 300,
        tags=("t" * 300, "a@b", "mlflow.user"),
    )
    run = place.run
    assert sorted(run.metrics.values()) == [[(0, number)] for number in range(len(keys))]
    assert sorted(map(int, run.params.values())) == list(range(len(keys)))
    assert sorted(map(int, run.artifacts.values())) == list(range(len(files)))
    assert len(run.images) == len(media)
    assert sorted(run.texts.values()) == sorted([*media, ""])
    assert len(run.tags) == 3
    assert not list(tmp_path.parent.glob("up*"))
    assert any("is stored as" in warning for warning in place.warnings)


@pytest.mark.slow
@at(*LOCAL, *ONLINE)
def test_params_of_every_json_type_arrive_and_a_killed_run_says_so(place):
    values = {"none": None, "list": [1, "a", [2]], "nan": math.nan, "big": 2**70, "empty": ""}
    values["source"] = "wandb-artifact://team/project/data:v1"
    place.deliver([Params(values=values, time=NOW)], status="killed")
    run = place.run
    assert set(run.params) == set(values)
    assert str(run.params["nan"]).lower() == "nan"
    assert run.status == "killed"


@pytest.mark.slow
@at("mlflow-sqlite", "tensorboard", "wandb-offline", *ONLINE)
def test_a_run_that_was_let_go_is_not_finished_and_can_be_continued(place):
    place.deliver(points("a", [0]), status="running")
    assert place.run.status == "running"
    place.deliver(points("a", [1]))
    assert (place.run.status, place.run.metrics) == ("finished", {"a": [(0, 0), (1, 1)]})


@pytest.mark.slow
@at("tensorboard", *ONLINE)
def test_a_run_is_new_at_first_and_after_it_was_deleted(place, tmp_path):
    first = place.deliver(points("a", [0]))
    assert first.is_new_run and not place.deliver().is_new_run
    assert place.make().has_run(place.info())
    if place.name == "mlflow":
        first.client.delete_run(first.run_id)
    elif place.name == "tensorboard":
        shutil.rmtree(tmp_path / "tensorboard")
    else:
        place.server.delete_runs()
    assert not place.make().has_run(place.info())
    assert place.deliver(points("a", [0, 1])).is_new_run
    assert not place.deliver().is_new_run
    assert place.run.metrics == {"a": [(0, 0), (1, 1)]}


@pytest.mark.slow
@at("mlflow-online", "tensorboard", "wandb-offline")
def test_a_superseded_folder_leaves_no_old_files(place, tmp_path):
    for name in ("first/old", "second/new"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    place.deliver(*([Artifact(name="out", path=tmp_path / name, time=NOW)] for name in ("first", "second")))
    assert place.run.artifacts == {"out/new": b"second/new"}


@pytest.mark.slow
@at(*LOCAL, *ONLINE)
def test_naming_the_destination_creates_nothing_and_asks_no_server(place, tmp_path):
    def destination(**options):
        return place.make().destination(place.info(options=options))

    other = {
        "comet": {"workspace": "other"},
        "mlflow": {"tracking_uri": "sqlite:///other.db"},
        "tensorboard": {"log_dir": "other"},
        "wandb": {"entity": "other"},
    }
    assert destination() == destination() != destination(**other[place.name])
    assert list(tmp_path.iterdir()) == []
    assert not (place.server and place.server.seen)


@pytest.mark.slow
def test_no_sdk_is_imported_before_it_is_needed_and_torch_never(jobs):
    script = """
        import sys
        from importlib.metadata import entry_points
        from pathlib import Path
        from ranktrack._model.records import RunInfo

        backends = {point.name: point.load()() for point in entry_points(group="ranktrack.backends")}
        assert not {"comet_ml", "mlflow", "tensorboard", "wandb"} & set(sys.modules)
        del backends["webhook"]  # it has no SDK
        for backend in backends.values():
            about = dict(id="a", name=None, project=None, tags=(), time=0, options={})
            backend.open(RunInfo(**about, dir=Path("."), warn=print))
            backend.close("finished")
        assert not {"torch", "tensorflow"} & set(sys.modules)
    """
    jobs.run(sys.executable, jobs.script(script), env={"WANDB_MODE": "offline", "COMET_START_ONLINE": 0})


def test_a_misspelt_skip_is_refused():
    memory = MemoryBackend()
    with pytest.raises(ValueError, match=r"skip has 'metric'.*metrics"):
        check_backend(lambda: memory, lambda info: memory, skip=["metric"])
