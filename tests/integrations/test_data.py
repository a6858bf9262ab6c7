"""The MNIST command's data: the bundled sample, and downloads from a mirror on loopback."""

import gzip
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ranktrack import TrackerError
from ranktrack_integrations.mnist import load_data
from tests.integrations.common import only_run
from tests.support.jobs import free_port

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]


@pytest.fixture
def mirror(tmp_path):
    """Serves 60 training and 21 test images in MNIST's format, and lists the downloads in `.fetched`."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    for part, count in (("train", 60), ("t10k", 21)):
        labels = bytes(index % 10 for index in range(count))
        images = struct.pack(">4i", 0x803, count, 28, 28) + b"".join(bytes([25 * y]) * 784 for y in labels)
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2i", 0x801, count) + labels)
        )

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            if self.headers["Method"] != "HEAD":  # torchvision marks its look for redirects so.
                server.fetched.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.fetched = []
        server.folder = folder
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_sample_is_split_without_overlap_and_has_every_digit_on_both_sides():
    train, val = load_data()
    assert (len(train), len(val)) == (4000, 1000)
    assert len({image.numpy().tobytes() for part in (train, val) for image in part.tensors[0]}) == 5000
    assert min(part.tensors[1].bincount(minlength=10).min() for part in (train, val)) > 50


def test_three_ranks_download_each_file_once(jobs, mirror):
    jobs.run("ranktrack-mnist", "--nproc", 3, "--epochs", 1, "--data", "fashion", "--mirror", mirror.url)
    assert len(mirror.fetched) == len(set(mirror.fetched)) == 4
    assert only_run().params["data"] == "fashion"


def test_downloaded_data_needs_no_server(mirror):
    load_data("mnist", "data", mirror=mirror.url)
    train, val = load_data("mnist", "data", mirror=f"http://127.0.0.1:{free_port()}")
    assert (len(train), len(val)) == (60, 21)


def test_a_failed_download_names_the_server_and_the_ways_out():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(TrackerError, match=rf"(?s){url}.*refused.*MNIST/raw.*--data sample"):
        load_data("mnist", "data", mirror=url)


def test_a_download_that_was_cut_short_is_explained(mirror):
    file = mirror.folder / "t10k-labels-idx1-ubyte.gz"
    file.write_bytes(file.read_bytes()[:20])
    for _ in range(2):
        with pytest.raises(TrackerError, match="Empty data/MNIST/raw"):
            load_data("mnist", "data", mirror=mirror.url)


def test_unknown_data_lists_the_choices():
    with pytest.raises(TrackerError, match="sample, mnist, fashion"):
        load_data("cifar")
