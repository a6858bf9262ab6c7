"""`log_params` flattens any config, masks its secrets and cuts it visibly. The provenance is here too."""

import argparse
import dataclasses
import enum
import functools
import json
import os
import sys
from pathlib import Path

import attrs
import ml_collections
import msgspec
import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from ranktrack import Params, list_runs, make_tracker
from ranktrack._model import params as rules
from ranktrack._model.secrets import Masker
from tests.support.collector import Collector
from tests.support.jobs import GIT, until
from tests.support.runs import the_run


def flat(params):
    return rules.flatten(params, Masker())


@dataclasses.dataclass
class Config:
    model: object


class Model(pydantic.BaseModel):
    head: dict


TREE = {"model": {"head": {"size": 8}}}


@attrs.define
class Attrs:
    model: object


class Struct(msgspec.Struct):
    model: object


class Sections:
    class model:
        head = TREE["model"]["head"]


class HeadConfig:
    __slots__ = ("size", "unset")

    def __init__(self):
        self.size = 8


@pytest.mark.parametrize(
    "params",
    [
        TREE,
        Config(Model(head={"size": 8})),
        argparse.Namespace(**TREE),
        OmegaConf.create(TREE),
        ml_collections.ConfigDict(TREE),
        ml_collections.FrozenConfigDict(TREE),
        Attrs({"head": HeadConfig()}),
        Struct(ml_collections.ConfigDict(TREE["model"])),
        Sections,
        Sections(),
    ],
    ids=type,
)
def test_every_kind_of_config_flattens_alike(params):
    assert flat(params) == {"model.head.size": 8}


def test_what_is_set_beside_the_declared_fields_is_kept():
    @dataclasses.dataclass
    class Data:
        _target_: str = "a"
        unannotated = 1

        @property
        def derived(self):
            raise AssertionError

    class Open(pydantic.BaseModel, extra="allow"):
        @pydantic.computed_field
        def double(self) -> int:
            return 2 * self.extra

    data = Data()
    data.late = 2
    data._cache = 3
    data.env = os.environ
    assert flat(data) == {"_target_": "a", "late": 2, "env": "<the environment>", "unannotated": 1}
    assert flat(Open(extra=2)) == {"extra": 2, "double": 4}


@pytest.mark.slow
def test_a_transformers_config_is_kept_whole():
    from transformers import BertConfig

    config = BertConfig(my_dropout=0.3)
    found = flat(config)
    assert (found["my_dropout"], found["model_type"], found["hidden_size"]) == (0.3, "bert", 768)
    assert found.keys() == flat(config.to_dict()).keys()


def test_models_and_loaders_are_not_opened():
    found = flat({"layers": torch.nn.ModuleDict(), "loader": torch.utils.data.DataLoader([1])})
    assert found == {"layers": "ModuleDict()", "loader": "<torch.utils.data.dataloader.DataLoader object>"}


def test_an_unresolvable_value_costs_only_itself():
    config = OmegaConf.create(
        {"a": {"b": {"c": "${x}", "d": "${nowhere}", "e": "???"}}, "x": [1, "${y}"], "y": 2}
    )
    assert flat(config) == {
        "a.b.c": [1, 2],
        "a.b.d": "<unresolved: InterpolationKeyError>",
        "a.b.e": "<unresolved: MissingMandatoryValue>",
        "x": [1, 2],
        "y": 2,
    }


def test_odd_values_become_text_that_is_the_same_on_every_launch():
    loop = {}
    loop["again"] = loop
    expected = [
        (Path("/data"), "/data"),
        (torch.bfloat16, "torch.bfloat16"),
        (json.dumps, "json.dumps"),
        (functools.partial(len), "partial(len)"),
        (functools.partial(print, "a", end=len), "partial(print, 'a', end=len)"),
        (enum.Enum("Colour", "RED").RED, "Colour.RED"),
        (np.float32(0.5), 0.5),
        (torch.tensor([1, 2]), [1, 2]),
        (np.zeros((200, 100)), "ndarray(shape=(200, 100), dtype=float64)"),
        (object(), "<object object>"),
        ({"b", "a"}, ["a", "b"]),
        (float("inf"), "inf"),
        ({}, "{}"),
        ("\udc80", "\\udc80"),
    ]
    assert [flat({"x": value})["x"] for value, _ in expected] == [text for _, text in expected]
    assert flat({"loop": loop}) == {"loop.again": "<contains itself>"}
    assert flat({"layers": [{"n": 1}, 2]}) == {"layers.0.n": 1, "layers.1": 2}


def test_names_that_flatten_alike_are_not_merged():
    assert flat({"a.b": 1, "a": {"b": 2}, 1: 3, "1": 4}) == {"a.b": 1, "a.b#2": 2, "1": 3, "1#2": 4}


@pytest.mark.slow
def test_depth_and_size_are_cut_visibly():
    deep = wide = {"leaf": 1}
    for _ in range(100):
        deep = {"d": deep}
        wide = {"l": wide, "r": wide}
    assert list(flat(deep).values()) == ["<cut: nested over 32 deep>"]
    assert "<cut: over 100000 values>" in flat(wide).values()


def test_a_long_list_costs_no_other_param():
    found = flat({"files": ["name"] * 120_000, "lr": 0.1})
    assert (found["files"][-1], found["lr"]) == ("<cut from 120000 items>", 0.1)


@pytest.mark.parametrize(
    "params",
    [
        {"api_key": {"prod": "s3cr3t-value"}},
        {"command": "run --api-key s3cr3t-value --fast"},
        {"command": "HF_TOKEN=s3cr3t-value run"},
        {"json": '{"api_key": "s3cr3t-value"}'},
        {"client": "Client(api_key='s3cr3t-value')"},
        {"notes": [["s3cr3t-value"]], "hf_key": "s3cr3t-value"},
        {"header": ("Authorization", "Basic s3cr3t-value-abcdef=")},
    ],
)
def test_a_secret_inside_another_value_is_masked(params):
    assert "s3cr3t" not in str(flat(params))


def test_ordinary_words_are_not_masked_for_standing_near_a_token():
    masker = Masker()
    masker.learn({"pool_token": "learnable"})
    text = (
        "learnable; next token: elephant; the key question; Basic hyperparameterization; sort_key=created_at"
    )
    text += "; usage: [--api-key KEY]; set --hub_token to log in"
    assert masker.text(text) == text


scalars = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary())
trees = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=15)


@given(st.dictionaries(st.text(), trees))
@pytest.mark.slow
def test_any_tree_flattens_to_strict_json_and_stays_so(tree):
    once = flat(tree)
    assert json.loads(json.dumps(once, allow_nan=False)) == once == flat(once)


@pytest.mark.parametrize(
    "name",
    ["hub_token", "token", "api-key", "wandb.apiKey", "DB_PASSWORD", "aws_secret_access_key", "secrets.db"],
)
def test_secrets_are_masked(name):
    assert flat({name: "abc"}) == {name: "***"}


def test_what_only_sounds_like_a_secret_is_kept():
    kept = {
        "max_tokens": 5,
        "tokenizer": "gpt2",
        "eos_token": "END",
        "my_token": "<x>",
        "use_auth_token": True,
    }
    kept |= {
        "key": "loss",
        "metric_key": "acc",
        "author": "me",
        "url": "https://host:80/a?b=c",
        "hub_token": None,
        "PWD": "/home/me/project",
    }
    assert flat(kept) == kept


@pytest.mark.slow
def test_no_secret_reaches_the_run_folder_or_a_backend(ledger, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["t.py", "--api-key", "SECRET-1", "--max_tokens", "5", "db.password=SECRET-2"]
    )
    monkeypatch.setenv("SOME_API_KEY", "SECRET-3")
    monkeypatch.setenv("ORDINARY", "SECRET-4")
    params = {
        "note": "uses SECRET-5",
        "hub_token": "SECRET-5",
        "db": "pg://me:SECRET-6@host/x?token=SECRET-7",
    }
    options = {"ledger": {"api_key": "SECRET-8"}}
    with pytest.raises(KeyError), make_tracker("ledger", params=params, options=options):
        print(params, sys.argv, "SECRET-3", options)
        raise KeyError(params["hub_token"])
    run = the_run()
    assert run.params == {"note": "uses ***", "hub_token": "***", "db": "pg://me:***@host/x?token=***"}
    assert run.provenance["command"].endswith("--api-key '***' --max_tokens 5 'db.password=***'")
    assert not [file for file in Path().rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]


@pytest.mark.slow
def test_a_long_value_is_cut_for_backends_and_whole_in_an_artifact(ledger):
    params = {f"p{index}": index for index in range(299)} | {"long": "x" * 20_000}
    make_tracker("ledger", params=params).finish()
    (sent,) = [record["values"] for record in ledger.records("Params")]
    assert (len(sent), len(sent["long"])) == (300, 1000)
    assert sent["long"].endswith("[cut from 20000 characters, whole in long-params.json]")
    assert json.loads(ledger.records("Artifact")[0]["content"]) == {"long": params["long"]}
    assert the_run().params == params


@pytest.mark.slow
def test_provenance_names_the_commit_and_the_versions(jobs):
    script = jobs.script("import ranktrack; ranktrack.make_tracker().finish()")
    for command in (["init", "-q"], ["add", script], ["commit", "-qm", "first"]):
        jobs.run(*GIT, *command)
    script.write_text(script.read_text() + " # edited")
    jobs.run(sys.executable, "script.py", "--lr", "1")
    found = the_run().provenance
    assert (found["git_commit"], found["git_dirty"]) == (
        jobs.run(*GIT, "rev-parse", "HEAD").output.strip(),
        "true",
    )
    assert (found["command"], found["world_size"]) == ("python script.py --lr 1", "1")
    make_tracker(dir="here").finish()
    found = the_run("here").provenance
    assert (found["torch"], found["cuda"]) == (torch.__version__, torch.version.cuda or "none")
    assert found["hosts"]
    assert sys.version.startswith(found["python"])


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_of_the_ranks_that_log_a_param_the_lowest_wins_whichever_comes_first(ranks, order):
    def work(rank):
        backend = Collector()
        with make_tracker(backend) as tracker:
            for turn in order:
                if turn == rank:
                    tracker.log_params({"all": rank, f"own{rank}": "old"}, any_rank=True)
                    tracker.log_params(
                        {f"own{rank}": "new"} | ({"some": rank} if rank else {}), any_rank=True
                    )
                    until(lambda: list_runs() and the_run().params.get(f"own{rank}") == "new")
                torch.distributed.barrier()
        return {name: value for record in backend.of(Params) for name, value in record.values.items()}

    delivered, _, _ = ranks(work, 3)
    assert the_run().params == delivered == {"all": 0, "some": 1, "own0": "new", "own1": "new", "own2": "new"}
