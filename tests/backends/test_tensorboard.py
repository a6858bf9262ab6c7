import html

import pytest

from ranktrack._model.backend import KindRefused
from ranktrack._model.records import Artifact, Params, Text, TrackerError
from tests.backends.places import NOW, at, line, points

pytestmark = at("tensorboard")


def test_what_was_not_flushed_before_a_crash_is_not_shown_twice(place):
    crashed = place.open()
    crashed.write(points("a", [0]))
    crashed.flush()
    unconfirmed = [points("a", [1]), [line("hello\n")]]
    for batch in unconfirmed:
        crashed.write(batch)
    place.deliver(*unconfirmed)
    assert (place.run.metrics, place.run.console) == ({"a": [(0, 0), (1, 1)]}, "hello\n")


def test_params_reach_the_hparams_tab_even_across_a_restart(place, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    crashed = place.open()
    crashed.write([Params(values={"lr": 0.5}, time=NOW)])
    crashed.flush()
    place.deliver([Params(values={"net": "cnn"}, time=NOW)])
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["lr"].number_value, hparams["net"].string_value) == (0.5, "cnn")


def test_text_is_shown_as_it_is_and_not_as_markdown(place, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    text = "__init__\n\n![x](a.png)\n```\n<b>bold</b>\n```\n# title"
    place.deliver([Text(name="notes", text=text, time=NOW)])
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("notes/text_summary")
    shown = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert shown == f"<pre><code>{html.escape(text)}\n</code></pre>"


def test_an_artifact_that_cannot_be_copied_does_not_stop_the_events(place, tmp_path):
    backend = place.open()
    with pytest.raises(KindRefused, match="could not be copied"):
        backend.write([Artifact(name="model", path=tmp_path / "missing", time=NOW)])
    backend.write(points("a", [0]))
    backend.close("finished")
    assert place.run.metrics == {"a": [(0, 0)]}


def test_the_scripts_own_files_in_the_folder_are_never_changed(place, tmp_path):
    folder, theirs = tmp_path / "tensorboard", {}

    def script_writes(*names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            theirs[name] = f'{{"secret": "{name}"}}'
            (folder / name).write_text(theirs[name])

    def records(number):
        (tmp_path / f"v{number}").mkdir()
        (tmp_path / f"v{number}" / str(number)).write_text("ours")
        yield [line(f"{number}\n", 2 * number)]
        yield [Params(values={f"p{number}": 1}, time=NOW)]
        for name in ("old", "late", "ours"):
            yield [Artifact(name=name, path=tmp_path / f"v{number}", time=NOW)]

    script_writes("events.out.tfevents.1.host.2.0", "labels.json", "params.new", "artifacts/old/model")
    assert place.deliver(*records(0)).is_new_run
    script_writes("console.log", "params.json", "artifacts/late/model", "media/notes.txt")
    place.deliver(*records(1))
    backend = place.deliver(*records(2))
    masked = []
    backend.mask_stored(lambda data: data.replace(b"secret", b"******"), masked.append)

    assert {name: (folder / name).read_text() for name in theirs} == theirs
    assert not [name for name in theirs for path in masked if (folder / name).is_relative_to(path)]
    assert (folder / "console-ranktrack-1.log").read_text() == "1\n2\n"
    for name in ("old-ranktrack-1", "late-ranktrack-1", "ours"):
        assert [file.name for file in (folder / "artifacts" / name).iterdir()] == ["2"]


def test_log_dir_gets_a_folder_per_run(place, tmp_path):
    backend = place.deliver(id="run-1", options={"log_dir": "boards"})
    assert backend.url == f"tensorboard --logdir {tmp_path}/boards/run-1"


@pytest.mark.parametrize("options", [{"logdir": "a"}, {"log_dir": "s3://bucket"}])
def test_a_wrong_option_is_explained(place, options):
    with pytest.raises(TrackerError, match="log_dir"):
        place.open(options=options)
