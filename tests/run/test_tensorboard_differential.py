"""The real `SummaryWriter`s are the specification.

Seeded scripts run on two ranks and are restarted once, plainly and under the tap. They must observe the same
and write the same event files, and the run must hold what those files do. Many scripts share one process, and
each has its own folder and tags.
"""

import inspect
import io
import json
import os
import random
import re
import shutil
import string
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean

import PIL.Image
import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from ranktrack import read_run
from tests.run.common import LOCAL, RUN
from tests.support.jobs import Jobs, free_port

pytestmark = pytest.mark.slow

SEEDS, LINES = 12, 40
RANKS = ATTEMPTS = range(2)
TORCH, X = "torch.utils.tensorboard", "tensorboardX"

# In these lines, {t} begins a tag, {s} is the step, and {v} is a value that differs between the ranks.
SCALARS = [
    "w.add_scalar('{t}loss', {v}, {s})",
    "w.add_scalar('{t}loss', torch.tensor([{v}], requires_grad=True), global_step=torch.tensor({s}))",
    "w.add_scalar(tag='{t}val/acc', scalar_value=np.float32({v}), global_step={s} + 0.5, walltime=1.0)",
    "w.add_scalar('{t}count', int({v}), np.int64({s}))",
    "w.add_scalars('{t}pair', dict(a={v}, b=np.array([{v} + 1])), {s})",
]
WITHOUT_STEP = ["w.add_scalar('{t}free', {v})"]
RECORDS = [
    "w.add_histogram('{t}weights', torch.arange(9.0) + {v}, {s})",
    "w.add_histogram('{t}weights', values=np.array([[1, {v}]]), global_step={s}, bins=3, max_bins=2)",
    "w.add_histogram_raw('{t}binned', 1, 3, 4, 8, 18, [2, 3], [1, 3], {s})",
    "w.add_image('{t}picture', torch.rand(3, 2, 2), {s})",
    "w.add_images('{t}pictures', torch.rand(2, 2, 2, 3), {s}, dataformats='NHWC')",
    "w.add_image_with_boxes('{t}boxes', torch.rand(3, 9, 9), torch.tensor([[1, 1, 5, 5]]), {s})",
    "w.add_text('{t}sample', 'once {v} é', {s})",
    "w.add_hparams(dict({t}lr=0.5, {t}name='a'), dict({t}score=7.5), **HPARAMS_FOLDER)",
    "w.flush()",
]
OBSERVATIONS = [
    "sorted(vars(w)), sorted(vars(w.file_writer or w)), type(w).__mro__",
    "[name for name in dir(w) if not name.startswith('__')]",
    "w.purge_step, len(w.default_bins), sorted(map(str, w.all_writers or ()))",
    "pickle.dumps(w) and None",
    "copy.deepcopy(w) and None",
    "sorted(vars(copy.copy(w)))",
    "pickle.loads(pickle.dumps(Writer.add_scalar)) is Writer.add_scalar",
    "str(inspect.signature(w.add_scalar)), w.add_histogram.__doc__, w.add_hparams.__qualname__",
    "[signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]",
]
MISTAKES = [
    "w.add_scalar('{t}loss', torch.ones(2), {s})",
    "w.add_scalar('{t}loss', None, {s})",
    "w.add_scalar('{t}loss', 1, 'late')",
    "w.add_scalar('{t}loss')",
    "w.add_scalar('{t}loss', 1, step={s})",
    "w.add_scalars('{t}pair', dict(a={v}, b=None), {s})",
    "w.add_histogram('{t}weights', torch.ones(0), {s})",
    "w.add_hparams([], [])",
    "w.add_text('{t}sample', 5, {s})",
    "w.add_onnx_graph('missing.onnx')",
]
SLOW_OR_ONLY_IN_FILES = [
    "w.add_figure('{t}figure', matplotlib.figure.Figure((0.2, 0.2)), {s}, close=False)",
    "w.add_video('{t}video', torch.rand(1, 2, 3, 4, 4), {s})",
    "w.add_audio('{t}sound', torch.rand(1, 20), {s})",
    "w.add_graph(torch.nn.Identity(), torch.ones(1))",
    "w.add_embedding(torch.ones(2, 2), global_step={s})",
    "w.add_mesh('{t}mesh', torch.ones(1, 3, 3), global_step={s})",
    "w.add_pr_curve('{t}pr', torch.ones(2), torch.ones(2), {s})",
    "w.add_pr_curve_raw('{t}raw_pr', *[[1.0, 0.0]] * 6, {s}, 2)",
    "w.add_custom_scalars(dict(a=dict(b=['Multiline', ['{t}loss']])))",
    "w.add_custom_scalars_marginchart(['a', 'b', 'c'])",
    "w.add_custom_scalars_multilinechart(['a', 'b'])",
]
OF_LIBRARY = {
    TORCH: [
        "w.add_scalar('{t}loss', {v}, {s}, new_style=True)",
        "w.add_scalar('{t}loss', {v}, {s}, new_style=True, double_precision=True)",
        "w.file_writer.add_summary(summary.scalar('{t}own', {v}, new_style=True), {s})",
        "w.add_tensor('{t}tensor', torch.ones(2), {s})",
        "w.get_logdir(), w.log_dir",
        "w.close(); hashlib.sha256(pickle.dumps(w)).hexdigest(); w.add_scalar('{t}loss', {v}, {s})",
        "w.close(); w = copy.deepcopy(w); w.add_scalar('{t}loss', {v}, {s})",
    ],
    X: [
        "w.add_scalar('{t}loss', [{v}], {s}, display_name='Loss')",
        "with w.use_metadata(global_step={s}): w.add_scalar('{t}loss', {v})",
        "w.add_openvino_graph('missing.xml')",
        "w.export_scalars_to_json(str(w.logdir) + '.json'), w.scalar_dict",
        "Writer(logdir=w.logdir, write_to_disk=False).add_scalar('{t}loss', {v}, {s})",
    ],
}
OPEN = [
    "w = Writer('{folder}', comment='unused', purge_step={purge}, flush_secs=9, filename_suffix='.{n}')",
    "w = Writer(log_dir=pathlib.Path('{folder}'), purge_step={purge}, max_queue=1, filename_suffix='.{n}')",
    "with Writer('{folder}', '', {purge}, filename_suffix='.{n}') as w: pass",
]
NOT_COMPARED = {
    "comet_config": "It sends to Comet, beside the event files. The tap does not touch it.",
    "kwargs": "tensorboardX passes them to a class that takes none.",
}


def tag_start(seed):
    return f"{string.ascii_lowercase[seed]}_"


def script(seed, rank, attempt):
    """The ranks make the same calls. The first two scripts use every line."""
    library = (TORCH, X)[seed % 2]
    purges = seed % 4 >= 2
    has_epochs = seed % 6 >= 4 and not purges
    draw = random.Random(2 * seed + attempt)
    usual = SCALARS * 4 + RECORDS + OBSERVATIONS + MISTAKES + OF_LIBRARY[library]
    if not purges:
        usual += WITHOUT_STEP * 3
    if seed < 2:
        lines = [*dict.fromkeys(usual), *SLOW_OR_ONLY_IN_FILES]
        draw.shuffle(lines)
    else:
        lines = draw.choices(usual, k=LINES)
    # A closed writer of tensorboardX would open its file anew, and lose it within the same second.
    opening = OPEN if library == TORCH else OPEN[:2]
    lines.insert(0, draw.choice(opening) + "\n")
    lines.insert(len(lines) // 2, "w.close()\n" + draw.choice(opening) + "\n")

    yield f"Writer = {library}.SummaryWriter"
    step = 8 * attempt
    for number, line in enumerate(lines):
        purge = None
        if "{purge}" in line and purges and (attempt or number):
            purge = step = draw.randint(0, step)
        step = 0 if has_epochs and step > 7 else step + draw.choice([0, 0, 1])
        value = draw.randrange(1, 400) / 4 + rank
        folder = f"boards/{tag_start(seed)}/rank{rank}"
        line = line.format(
            t=tag_start(seed), s=step, v=value, folder=folder, purge=purge, n=f"{attempt}.{number}"
        )
        name = "run_name" if library == TORCH else "name"
        yield from line.replace("**HPARAMS_FOLDER", f"{name}='trial{attempt}.{number}'").splitlines()
    yield "w.flush()"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the folders `plain` and `tapped`, in which the scripts have run. xdist's workers share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "differential"
    with FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            run_the_scripts(folder)
            (folder / "done").touch()
    return folder


def run_the_scripts(folder):
    for attempt in ATTEMPTS:
        for rank in RANKS:
            lines = [line for seed in range(SEEDS) for line in script(seed, rank, attempt)]
            (folder / f"{attempt}-{rank}.json").write_text(json.dumps(lines))
    (folder / "plain").mkdir()
    (folder / "tapped").mkdir()
    driver = Path(__file__).parent / "scripts/writer_lines.py"
    jobs = Jobs(folder)
    try:
        jobs.run(sys.executable, driver, *sorted(folder.glob("*.json")), cwd=folder / "plain")
        for attempt in ATTEMPTS:
            env = LOCAL | {"RANKTRACK_RUN_ID": "run", "WORLD_SIZE": 2}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
            command = sys.executable, *RUN, driver
            started = [
                jobs.start(
                    *command,
                    folder / f"{attempt}-{rank}.json",
                    env=env | {"RANK": rank},
                    cwd=folder / "tapped",
                )
                for rank in RANKS
            ]
            for job in started:
                assert "not carried over" not in job.wait().output
    finally:
        jobs.clean_up()


def events(board):
    """All in a writer's folder and those below, in the order of writing, each with its folder's path."""
    found = []
    for path in board.rglob("events.out.*"):
        written = 0  # An event may have an earlier time, which the script gave it.
        for event in LegacyEventFileLoader(str(path)).Load():
            written = max(written, event.wall_time)
            if not event.HasField("file_version"):
                found.append((written, str(path.parent.relative_to(board)), event))
    return [(place, event) for _, place, event in sorted(found, key=lambda one: one[0])]


def boards(folder, seed):
    return [folder / f"boards/{tag_start(seed)}/rank{rank}" for rank in RANKS]


def shown(board):
    """What TensorBoard shows: for each kind and key, the steps and values that no purge hides."""
    found = []
    for place, event in events(board):
        if event.HasField("session_log"):
            found = [one for one in found if one[0] in ("params", "results") or one[2] < event.step]
        found += [
            (kind, key, event.step, x) for value in event.summary.value for kind, key, x in read(place, value)
        ]
    by_kind = defaultdict(lambda: defaultdict(list))
    for kind, key, step, value in found:
        by_kind[kind][key].append((step, value))
    return by_kind


def read(place, value):
    plugin = value.metadata.plugin_data
    if value.HasField("simple_value") and place.startswith("trial"):
        yield "results", value.tag, value.simple_value
    elif value.HasField("simple_value"):  # `add_scalars` has a folder for each curve.
        yield "scalars", value.tag if place == "." else f"{value.tag}/{place[-1]}", value.simple_value
    elif plugin.plugin_name == "scalars":
        yield "scalars", value.tag, [*value.tensor.float_val, *value.tensor.double_val][0]
    elif plugin.plugin_name == "text":
        yield "texts", value.tag.removesuffix("/text_summary"), value.tensor.string_val[0].decode()
    elif plugin.plugin_name == "hparams":
        for name, param in HParamsPluginData.FromString(plugin.content).session_start_info.hparams.items():
            yield "params", name, getattr(param, param.WhichOneof("kind"))
    elif value.HasField("histo"):
        yield "histograms", value.tag, value.histo
    elif value.HasField("audio"):
        yield "media", value.tag, value.audio.encoded_audio_string
    elif value.image.encoded_image_string.startswith(b"GIF"):
        yield "media", value.tag, value.image.encoded_image_string
    elif value.HasField("image"):
        yield "images", value.tag, pixels(value.image.encoded_image_string)


def pixels(png):
    with PIL.Image.open(io.BytesIO(png)) as image:
        return image.size, image.convert("RGB").tobytes()


def totals(histograms):
    """For each step, the count, sum, minimum and maximum of histograms that are given as such."""
    by_step = defaultdict(list)
    for step, figures in histograms:
        by_step[step].append(figures)
    columns = {step: list(zip(*some, strict=True)) for step, some in by_step.items()}
    return {
        step: (sum(n), sum(total), min(low), max(high)) for step, (n, total, low, high) in columns.items()
    }


def test_the_scripts_observe_the_same(folder):
    paths = sorted((folder / "plain").glob("*.seen.json"))
    assert len(paths) == len(RANKS) * len(ATTEMPTS)
    for path in paths:
        plain = json.loads(path.read_text())
        for line, tapped in zip(plain, json.loads((folder / "tapped" / path.name).read_text()), strict=True):
            assert tapped == line
        assert not [line for line, seen in plain if re.search("raised (Name|Syntax)Error", seen)]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_event_files_are_the_same(folder, seed):
    def content(board):
        # A graph's names depend on how many graphs the process has traced.
        found = [(place, one.step, one.WhichOneof("what"), one.summary) for place, one in events(board)]
        for value in (value for *_, summary in found for value in summary.value):
            if value.tag == "_hparams_/session_start_info":  # It holds a map, which has no fixed order.
                data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
                value.metadata.plugin_data.content = data.SerializeToString(deterministic=True)
        others = [path.relative_to(board) for path in board.rglob("*") if "tfevents" not in path.name]
        return found, sorted(others)

    for plain, tapped in zip(boards(folder / "plain", seed), boards(folder / "tapped", seed), strict=True):
        assert content(tapped) == content(plain)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_run_has_what_the_event_files_have(folder, seed):
    run = read_run(folder / "tapped/runs/run")
    ranks = [shown(board) for board in boards(folder / "plain", seed)]

    def stored(by_key):
        return {key: some for key, some in by_key.items() if key.startswith(tag_start(seed))}

    def of_all_ranks(kind):
        return {key: [one for rank in ranks for one in rank[kind][key]] for key in ranks[0][kind]}

    points = {}
    for key in ranks[0]["scalars"]:
        iterations = list(zip(*(rank["scalars"][key] for rank in ranks), strict=True))
        steps = range(len(iterations)) if key.endswith("free") else [first[0] for first, *_ in iterations]
        points[key] = [(step, mean(v for _, v in one)) for step, one in zip(steps, iterations, strict=True)]
    assert points
    series = {key: list(zip(*map(list, run.series(key)[:2]), strict=True)) for key in stored(run.metrics)}
    assert {key: some for key, some in series.items() if some} == points

    results = {key: some[-1][1] for key, some in ranks[0]["results"].items()}
    assert stored(run.summary) == {key: some[-1][1] for key, some in points.items()} | results
    assert stored(run.params) == {key: some[-1][1] for key, some in ranks[0]["params"].items()}

    assert {
        key: totals((step, (one.count, one.sum, one.min, one.max)) for step, one in some)
        for key, some in stored(run.histograms).items()
    } == {
        key: totals((step, (one.num, one.sum, one.min, one.max)) for step, one in some)
        for key, some in of_all_ranks("histograms").items()
    }
    for kind, by_key, content in [
        ("images", run.images, lambda step, path: (step, pixels(path.read_bytes()))),
        ("media", run.media, lambda step, path: (step, path.read_bytes())),
    ]:
        found = {key: Counter(content(*one) for one in some) for key, some in stored(by_key).items()}
        assert found == {key: Counter(some) for key, some in of_all_ranks(kind).items()}
    texts = {
        key: Counter((row["step"], row["text"]) for row in rows) for key, rows in stored(run.tables).items()
    }
    assert texts == {key: Counter(some) for key, some in of_all_ranks("texts").items()}


@pytest.mark.parametrize(("library", "seed"), [(TORCH, 0), (X, 1)])
def test_every_public_member_and_argument_is_compared_or_has_a_reason(library, seed):
    writer = pytest.importorskip(library).SummaryWriter
    text = "\n".join(line for each in range(seed, SEEDS, 2) for line in script(each, 0, 0))
    members = {name for name in dir(writer) if not name.startswith("_")}
    arguments = set(inspect.signature(writer).parameters)
    called = set(re.findall(r"\bw\.(\w+)\(", text))
    given = {name for call in re.findall(r"Writer\(.*", text) for name in re.findall(r"(\w+)=", call)}
    assert members - called == set()
    assert arguments - given <= set(NOT_COMPARED)
