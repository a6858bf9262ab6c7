"""A secret in a metric's key does not reach a backend."""

from ranktrack import Point
from ranktrack._delivery.masking import masked_records
from ranktrack._model.secrets import process_masker
from tests.support.secrets import K


def test_curves_whose_keys_differ_only_in_a_secret_stay_apart():
    process_masker.remember([f"{K}a", f"{K}b", "training"])
    keys = [f"latency/{K}a", f"latency/{K}b", "training/loss"]
    got = []
    for step in range(2):
        got += masked_records([Point(key=key, step=step, value=1, time=0) for key in keys])
    first, second, plain = dict.fromkeys(point.key for point in got)
    assert (first[:12], second[:12], plain) == ("latency/***-", "latency/***-", "training/loss")
