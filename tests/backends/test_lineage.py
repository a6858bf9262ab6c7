"""Versions, aliases and inputs, as each SDK has stored them."""

import pytest

from ranktrack import Artifact, Input, Reference
from tests.backends.places import LOCAL, NOW, at


@pytest.mark.slow
@at(*LOCAL)
def test_the_best_version_outlasts_a_later_one_and_an_input_is_named(place, tmp_path):
    records = []
    for number, aliases in enumerate([("best",), ("best",), ()]):
        path = tmp_path / f"{number}.pt"
        path.write_text(f"weights {number}")
        version = {"version": f"v{number}", "step": 10 * number, "aliases": aliases}
        records.append(Artifact(name="model.pt", path=path, time=NOW + number, **version))
    records.append(Reference(name="data", uri="s3://bucket/a", time=NOW, version="v0", aliases=("clean",)))
    records.append(Input(run_id="base", name="model.pt", version="v3", time=NOW))
    place.deliver(*([record] for record in records))

    run = place.run
    assert run.artifacts["model.pt"] == b"weights 2"
    assert [text for name, text in run.provenance.items() if name.startswith("input.")] == [
        "base/model.pt:v3"
    ]
    if place.name == "wandb":
        assert [run.aliases["model.pt", alias] for alias in ("best", "latest")] == ["v1", "v2"]
        assert run.aliases["data", "clean"] == "v0"
    else:
        assert (run.artifacts["model.pt@best"], run.references["data@clean"]) == (
            b"weights 1",
            "s3://bucket/a",
        )
        versions = [run.provenance[f"artifact.model.pt.{alias}"] for alias in ("best", "latest")]
        assert versions == ["v1 at step 10", "v2 at step 20"]
