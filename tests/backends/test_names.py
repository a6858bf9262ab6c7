import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrack._model.records import Point
from ranktrack.backends import comet, mlflow, tensorboard, wandb
from ranktrack.backends._conversions import SAME_MOMENT, group_into_rows
from ranktrack.backends._names import AdaptedNames, NameRule
from ranktrack.backends.comet import _assets
from ranktrack.backends.comet import _settings as _comet_settings
from ranktrack.backends.mlflow import _artifacts, _store
from ranktrack.backends.tensorboard import _folder
from ranktrack.backends.wandb import _media, _settings

RULES = {
    f"{module.__name__}.{name}": rule
    for module in (
        *(comet, _assets, _comet_settings),
        *(mlflow, _artifacts, _store),
        *(tensorboard, _folder),
        *(wandb, _media, _settings),
    )
    for name, rule in vars(module).items()
    if isinstance(rule, NameRule)
}
PIECES = [*"/._-@ ~é\n\ud800", "..", "step", "_wandb", "mlflow.", "ranktrack", "images", "console", ".log"]
names = st.one_of(st.text(), st.lists(st.sampled_from([*PIECES, "a" * 60, "損" * 60])).map("".join))


@given(names, names)
def test_every_rule_gives_distinct_names_that_it_accepts(one, other):
    for label, rule in RULES.items():
        adapted = rule.adapt(one)
        assert rule.accepts(adapted), label
        assert (adapted == rule.adapt(other)) == (one == other), label
        assert adapted == one or rule.adapt(adapted) != adapted, label


@given(names)
def test_no_file_name_leaves_its_folder(name):
    files = [rule for label, rule in RULES.items() if label.endswith(("FILE", "FOLDER", "MEDIA"))]
    assert len(files) >= 8
    for rule in files:
        assert not {"", ".", ".."} & set(rule.adapt(name).split("/"))


@pytest.mark.slow
@given(names)
def test_the_sdks_own_checks_accept_the_adapted_names(name):
    from mlflow.utils import validation
    from wandb import Artifact, Settings

    validation._validate_metric(mlflow._KEY.adapt(name), 0.0, 0, 0)
    validation._validate_param(f"{mlflow._PARAM.adapt(name)} from 2020-01-01 00:00:00.000000", "")
    validation._validate_tag(mlflow._TAG.adapt(name), "")
    Artifact(_media.ARTIFACT.adapt(name), "artifact")
    Settings(
        project=_settings.PROJECT.adapt(name),
        run_id=_settings.ID.adapt(name),
        run_tags=[_settings.TAG.adapt(name)],
    )


def test_renames_never_change_since_resumed_runs_depend_on_them():
    assert mlflow._KEY.adapt("train/loss") == "train/loss"
    assert mlflow._KEY.adapt("recall@5") == "recall_5--80191039"
    assert re.fullmatch(r"console--[0-9a-f]{8}\.log", _artifacts.FILE.adapt("console.log"))


def test_many_renames_are_one_message():
    warnings = []
    keys = AdaptedNames(mlflow._KEY, warnings.append)
    assert keys["loss"] == "loss" and len({keys[f"recall@{n}"] for n in range(5, 1105)}) == 1100
    (warning,) = warnings
    assert warning.startswith("the key 'recall@5' is stored as 'recall_5--80191039'; any other")


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3), st.floats(0, 0.5))))
def test_rows_keep_every_point_in_order_with_its_step_and_time(logged):
    points = [Point(key=key, step=step, value=time, time=time) for key, step, time in logged]
    found = group_into_rows(points, {key: key for key in "abc"})
    for key in "abc":
        series = [(row.step, row.values[key]) for row in found if key in row.values]
        assert series == [(point.step, point.value) for point in points if point.key == key]
    assert all(abs(time - row.time) <= SAME_MOMENT for row in found for time in row.values.values())


def test_points_that_come_key_by_key_still_share_one_row_per_step():
    points = [Point(key=key, step=step, value=0, time=0) for key in "ab" for step in range(3)]
    assert len(group_into_rows(points, {"a": "a", "b": "b"})) == 3
