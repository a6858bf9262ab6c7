"""The run's copies of small text files lose their secrets, and all else stays byte for byte."""

import json
import os
import pickle
from pathlib import Path

from ranktrack import make_tracker
from ranktrack._journal import files, masking
from tests.support.runs import the_run
from tests.support.secrets import K, holding

COMMIT = "3f786850e387550fdab836ed7e6dc881de23001b"

# Each @ becomes a secret of its own that the process does not know, and must end up as ***.
WITH_SECRETS = {
    ".hydra/config.yaml": "lr: 0.1\r\nwandb:\r\n  key: @\r\nhf_token: '@'\r\neos_token: <|endoftext|>\r\n",
    ".hydra/overrides.yaml": "- lr=0.1\n- +wandb.key=@\n",
    ".hydra/hydra.yaml": "override_dirname: db.password=@,lr=0.1\n",
    ".env": 'export HF_TOKEN_WRITE=@\nDB_PASSWORD="@"\nOTHER_KEY=$MY_KEY\n',
    "app.ini": "[db]\npassword    = @\n",
    "config.json": '{"wandb":{"key":"@"},"api_key":12345678,"token":"<s>"}',
    "job.sh": "wandb login @\npython train.py --hub-token @ --api-key $(cat key)\n",
    "train.py": 'API_KEY: str = "@"\nos.environ["HF_TOKEN"] = \'@\'\nlogin(token="@")\n',
    "train.log": "\x1b[1mGET https://a.example/v1?api_key=@&page=2\nAuthorization: Bearer @\npassword=@\n",
    "report.html": '<a href="https://a.example/?token=@">é</a>',
}
WITHOUT_SECRETS = {
    "model.py": (
        "token = tokenizer(x)\napi_key = args.api_key\npassword = get_password_v2()\n"
        'url = f"postgres://{user}:{password}@{host}/db?token={token}"\nimport postgres\n'
        'def f(credentials: "google.oauth2.Credentials", auth="oauth-m2m", api_key="your-key-here"): ...\n'
        f'secret_key = "WANDB_API_KEY"\neos_token = "<|endoftext|>"\ncache = {{"key": "{COMMIT}"}}\n'
        '"""As in https://user:password@host."""\n'
    ),
    "defaults.yaml": (
        "api_key: ${oc.env:WANDB_API_KEY}\npassword: ???\nhub_token: <your token>\nsecret: *default_secret\n"
        f"pad_token: endoftext\nsort_key: input_length\ncache_key: {COMMIT}\nmax_tokens: 100000000\n"
    ),
    "vocab.json": json.dumps({"token": 1, "password": 12345678, "postgres": 3, "api_key=abcd1234": 4}),
    "merges.txt": "post gres\npostgres ql\npassword =12345678a\n",
    "data.jsonl": json.dumps({"key": COMMIT, "token": "elephants", "secret": "Geheimnis"}) + "\n",
    "plot.html": "<script>f({accessToken:t._fullLayout._mapboxAccessToken,password:e.form1.value})</script>",
}


def test_a_folder_loses_its_secrets_and_nothing_else(capfd, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("MY_API_KEY", "known-K3y-0123")
    given = {}
    expected = {}
    for number, (name, text) in enumerate(WITH_SECRETS.items()):
        first, *rest = text.split("@")
        given[name] = (first + "".join(f"{K}{number}x{i}{part}" for i, part in enumerate(rest))).encode()
        expected[name] = text.replace("@", "***").encode()
    for encoding in "utf-8-sig", "utf-16", "utf-32", "latin-1":
        given[f"{encoding}.txt"] = "é known-K3y-0123\r\n".encode(encoding)
        expected[f"{encoding}.txt"] = "é ***\r\n".encode(encoding)
    same = {name: text.encode() for name, text in WITHOUT_SECRETS.items()} | {
        "state.pkl": pickle.dumps({"a": "known-K3y-0123"}, 0),
        "state": pickle.dumps({"a": "known-K3y-0123"}),
        "weights.dat": b"text " * 1000 + b"\0known-K3y-0123",
    }
    for name, data in (given | same).items():
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_bytes(data)
    Path("code/.env").chmod(0o600)
    with make_tracker() as tracker:
        tracker.log_artifact("code")
        tracker.log_artifact("code/.env")
        tracker.log_media("report", "code/report.html")
        tracker.flush()
        print(f"{K}0x0")  # A config has shown it to be a secret.
    run = the_run()
    for name, data in (expected | same).items():
        assert (run.artifacts["code"] / name).read_bytes() == data, name
        assert Path("code", name).read_bytes() == (given | same)[name]
    assert holding(K) == []
    assert run.artifacts[".env"].stat().st_mode & 0o777 == 0o600
    assert capfd.readouterr().err.count("holds a secret") == 1


def test_a_file_with_another_name_is_not_written_to():
    Path("mine.yaml").write_text(f"api_key: {K}\n")
    Path("copy").mkdir()
    os.link("mine.yaml", "copy/linked.yaml")
    assert masking.mask_new_copy(Path("copy/linked.yaml"), lambda: None) == ["linked.yaml"]
    assert Path("copy/linked.yaml").read_text() == "api_key: ***\n"
    assert Path("mine.yaml").read_text() == f"api_key: {K}\n"


def test_a_copy_that_cannot_be_masked_is_not_kept(capfd, monkeypatch):
    Path("config.yaml").write_text(f"api_key: {K}\n")
    monkeypatch.setattr(files.masking, "DRAFT", "missing/draft")
    with make_tracker() as tracker:
        tracker.log_artifact("config.yaml")
    assert (the_run().artifacts, holding(K)) == ({}, [])
    assert "could not keep 'config.yaml'" in capfd.readouterr().err
