"""An SDK of the wrong version is named, and passes for neither an outage nor bad data."""

import re
from dataclasses import replace

import pytest

from ranktrack._model.backend import Incompatible
from ranktrack.backends._sdk import COMET, MLFLOW, WANDB, Sdk
from tests.support.jobs import ROOT


def test_a_changed_signature_names_the_version_to_install():
    with (
        pytest.raises(Incompatible, match=r"TypeError.*pip install 'an-sdk==1\.2\.\*'"),
        Sdk("an_sdk", "1.0", "1.2").blamed(),
    ):
        len([], nowait=True)


def test_a_missing_driver_is_not_blamed_on_the_sdk():
    with pytest.raises(ModuleNotFoundError), MLFLOW.blamed():
        __import__("no_such_driver")


@pytest.mark.parametrize("sdk", [COMET, MLFLOW, WANDB], ids=lambda sdk: sdk.module)
def test_the_floor_is_the_one_that_is_declared_and_tested(sdk):
    name = sdk.module.replace("_", "-")
    assert f'"{name}>={sdk.oldest}"' in (ROOT / "pyproject.toml").read_text()
    assert re.search(rf"{name}=={sdk.oldest}\b", (ROOT / "Makefile").read_text())


@pytest.mark.slow
def test_an_sdk_below_the_floor_names_the_version_to_install():
    WANDB.require()
    with pytest.raises(
        Incompatible, match=r"wandb 0\.\d+\.\d+ is older than 0.100: pip install 'wandb==0.101"
    ):
        replace(WANDB, oldest="0.100", newest="0.101").require()
