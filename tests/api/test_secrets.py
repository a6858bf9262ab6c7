"""Secrets in the layouts that configs and commands really have, and the names that must stay readable."""

import json
import re
import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrack import make_tracker
from ranktrack._capture import console
from ranktrack._model.params import flatten
from ranktrack._model.secrets import MAX_VALUE_LENGTH, Masker
from tests.support.runs import the_run

K = "q7Zr2Lm9Xw4Tb8Nc5Vd1Hs6Jf"
COMMIT = "3f786850e387550fdab836ed7e6dc881de23001b"

# Each K must become ***, and all else must stay as it is.
LAYOUTS = {
    "hydra": {
        "wandb": {"key": K, "project": "p", "entity": "lab", "metric_key": "acc", "id": "1x9k2m3p"},
        "logger": {"comet": {"_target_": "a.CometLogger", "api_key": K, "experiment_key": COMMIT[:32]}},
        "hydra": {"job": {"env_set": {"HF_TOKEN": K, "TOKENIZERS_PARALLELISM": "false"}}},
        "overrides": ["lr=0.1", f"+wandb.key={K}", f"++db.pass={K}", "sort.key=loss"],
        "keys": {"openai": K, "image": "jpg"},
    },
    "transformers": {
        "hub_token": K,
        "token": K,
        "use_auth_token": True,
        "include_tokens_per_second": False,
        "model": {"pad_token_id": 0, "num_key_value_heads": 8, "revision": COMMIT},
        "tokenizer": {"token": K, "eos_token": "</s>", "additional_special_tokens": ["<a>", "token", "b"]},
        "lora": {"target_modules": ["query", "key", "value"]},
        "columns": ["token", "ner_tags", "password", "label"],
    },
    "lightning": {
        "trainer": {
            "logger": [{"class_path": "NeptuneLogger", "init_args": {"api_token": K, "prefix": "fold0"}}],
            "callbacks": [{"init_args": {"monitor": "val/loss", "key": "val/acc_top5_at_epoch_100"}}],
        },
        "mlflow": {"tracking_uri": f"https://me:{K}@mlflow.example.org", "tags": [{"key": "team"}]},
    },
    "deepspeed": {
        "comet": {"enabled": True, "api_key": K, "experiment_key": None},
        "wandb": {"enabled": True, "team": "lab", "login": {"key": K}},
        "data_efficiency": {"random_ltd": {"token_mask_name": "mask", "total_layer_num": 24}},
    },
    "torchtune": {
        "tokenizer": {"_component_": "llama3_tokenizer", "special_tokens_path": "/m/tokens.json"},
        "dataset": {"column_map": {"input": "q"}, "text_key": "body", "hf": {"token": K}},
        "kaggle": {"username": "me", "key": K},
    },
    "axolotl": {
        "special_tokens": {"pad_token": "<|end_of_text|>", "eos_token": "END"},
        "tokens": ["<|im_start|>", "User"],
        "hf_use_auth_token": True,
        "comet_api_key": K,
        "datasets": [{"message_field_role": "from", "chat_key": "conversations"}],
    },
    "diffusers": {
        "instance_token": "sks",
        "class_token": "dog",
        "placeholder_token": "<cat-toy>",
        "modifier_token": "new1+new2",
        "trigger_token": "ohwx_person",
        "identifier_token": "TOK",
        "hub_token": K,
    },
    "encoders": {
        "pooling_token": "cls",
        "pooling": {"token": "cls"},
        "register_token": "learnable",
        "response_token": "### Response:",
        "wandb": {"keys": ["loss", "acc"]},
        "first_pass": "greedy",
        "cache_key": COMMIT,
        "s3": {"key": "data/2024/shard-000001.tar", "access": {"key": K}},
    },
    "detectron": {
        "opts": ["SOLVER.BASE_LR", "0.1", "WANDB.KEY", K, "MODEL.KEY", "backbone_r50"],
        "hook": "https://github.com/lab/repo/blob/main/engine/hooks/checkpoint_hook_for_ema.py",
    },
    "kubernetes": {
        "env": [{"name": "WANDB_API_KEY", "value": K}, {"name": "NCCL_DEBUG", "value": "INFO"}],
        "args": ["--lr", 0.1, "--hub-token", K, f"--env=HF_TOKEN={K}", "--max-tokens", 5],
        "mixed": ["--token", K, {"retries": 2}],
        "forward": ["HF_TOKEN", "WANDB_API_KEY"],
        "pairs": [["api_key", K], ["region", "eu-west-1"]],
        "setup": f"wandb login {K} && train --model_args pretrained=gpt2,token={K} --fast",
    },
    "services": {
        "judge": {"together_key": K, "api_key_env": "TOGETHER_KEY", "token_file": "/run/tokens/a1"},
        "HF_TOKEN_WRITE": K,
        "api_key_2": K,
        "azure": f"AccountName=lab;AccountKey={K};EndpointSuffix=core.windows.net",
        "json": json.dumps({"wandb": {"key": K}, "lr": 1}),
    },
    "notifications": {
        "a": f"https://hooks.slack.com/{K}",
        "b": f"https://discord.com/api/webhooks/{K}",
        "c": f"https://api.telegram.org/bot{K}/sendMessage",
        "d": f"https://lab.webhook.office.com/{K}",
        "e": f"https://chat.example.org/hooks/{K}",
        "webhook": {"timeout": 5, "events": "on_failure"},
        "slack": {"channel": "#runs"},
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_loses_its_secrets_and_nothing_else(name):
    def filled():
        """Each secret differs from the others, so that none is found only because another was."""
        first, *rest = json.dumps(LAYOUTS[name]).split(K)
        return json.loads(first + "".join(f"{K}{index:03}{part}" for index, part in enumerate(rest)))

    def leaves(value, path):
        if isinstance(value, dict) or (isinstance(value, list) and dict in map(type, value)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(item, [*path, str(key)])
        else:
            yield ".".join(path), value

    expected = json.loads(json.dumps(LAYOUTS[name]).replace(K, "***"))
    assert flatten(filled(), Masker()) == dict(leaves(expected, []))


@pytest.mark.parametrize(
    "params",
    [
        {"wandb": {"key": "s3cr3t"}},
        {"db": {"pass": "s3cr3t"}},
        {"notify": {"webhook_url": "https://example.org/s3cr3t"}},
        {"slack": {"url": "https://example.org/s3cr3t"}},
        {"hf_tokens": ["s3cr3t", "other"]},
        {"login": ("password", "s3cr3t")},
        {"client": "Client(password='my s3cr3t phrase')"},
        {"pem": "-----BEGIN PRIVATE KEY-----\n" + "s3cr3t" * 10 + "\n-----END PRIVATE KEY-----"},
        {"hosts": {"https://me:s3cr3t@example.org": 1}},
    ],
)
def test_a_secret_that_does_not_look_generated_is_masked_too(params):
    assert "s3cr3t" not in str(flatten(params, Masker()))


@pytest.mark.parametrize(
    "command",
    [
        f"wandb.key={K} lr=0.1",
        f"--wandb.key {K} --instance_token sks --pooling_token=cls",
        f"--set wandb.key {K} --use_auth_token True",
        f"--wandb_args project=p,key={K}",
        f"--cfg-options=wandb.key={K} --hub-token --fast",
        f"'wandb={{key: {K}, project: p}}'",
        f"--notify https://hooks.slack.com/{K} --commit {COMMIT}",
    ],
)
def test_a_command_loses_its_secrets_and_nothing_else(command):
    assert Masker().command(shlex.split(command)) == shlex.split(command.replace(K, "***"))


@pytest.mark.parametrize(
    "text",
    [
        f"s3://me:{K}/a+b/{K}@bucket/a@b",
        f"The key api_key={K} is mine",
        f"Run it with --Hub-Token {K} now",
        f"A task-specific key: sk-{K}{K}, or Bearer {K}",
        "http://localhost:8000/users/@me hf://datasets/a/b@main file://C:/a/b@c http://[::1]:80/a@b",
        "The key idea is to pass the token count on, see https://a.b/c. Next token: elephant",
    ],
)
def test_a_text_loses_its_secrets_and_nothing_else(text):
    assert Masker().text(text) == re.sub(f"(sk-)?{K}(.{{0,5}}{K})?", "***", text)


def test_a_secret_from_the_command_or_the_options_is_known_everywhere(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", f"wandb.key={K}"])
    with make_tracker(params={"copy": K}, options={"wandb": {"key": "from-options"}}):
        print(K, "from-options")
    assert (the_run().params, the_run().console) == ({"copy": "***"}, "*** ***\n")


@given(st.integers(0, 130), st.sampled_from([K, f"hf_{K}{K}", f"://me:{K}@"]), st.sampled_from([0, 500]))
def test_no_cut_leaves_half_a_secret(offset, secret, repeats):
    masker = Masker()
    masker.learn({"password": K} if secret == K else {})
    text = masker.text(" " * offset + f"{secret} " * (1 + repeats) + " " * 200, 120)
    assert len(text) <= 120
    assert K[:2] not in text


def test_a_long_console_line_is_not_cut_within_a_secret():
    with make_tracker(params={"password": K}):
        print("x" * (console.MAX_LINE_LENGTH - 10), K)
    assert the_run().console.endswith("x ... [cut]\n")


def test_a_long_traceback_is_not_cut_within_a_secret():
    with pytest.raises(ValueError, match=K), make_tracker(params={"password": K}):
        raise ValueError(f"{K} " * 20_000)
    start, end = re.split(r"\.\.\. \[cut from \d+ characters\]", the_run().console)
    assert (start.split()[-1], end.split()[:3]) == ("***", ["[rank", "0]", "***"])


def test_only_the_start_of_huge_input_is_searched(monkeypatch):
    searched = []
    search = Masker._search
    monkeypatch.setattr(
        Masker, "_search", lambda self, text, found: searched.append(len(text)) or search(self, text, found)
    )
    huge = "x" * 50_000_000
    found = flatten({"text": huge, huge: 1, "list": [huge] * 1000}, Masker())
    (word,) = Masker().command([huge])
    notice = "... [cut from 50000000 characters]"
    assert found["text"] == word == huge[: MAX_VALUE_LENGTH - len(notice)] + notice
    assert found["list"] == [word, "<cut from 1000 items>"]
    assert list(found)[1].endswith(notice)
    assert sum(searched) < 6 * MAX_VALUE_LENGTH
