"""An error that was being handled before a tracker was made says nothing about its run."""

import contextlib
import gc
import weakref

import pytest

from ranktrack import list_runs, make_tracker
from tests.support.runs import the_run


class OutOfMemoryError(Exception):
    pass


def in_except(work, error):
    try:
        raise error
    except error:
        return work()


def in_finally(work, error):
    with contextlib.suppress(error):
        try:
            raise error
        finally:
            work()


def by_finish(body=lambda: None):
    tracker = make_tracker()
    try:
        body()
    finally:
        tracker.finish()


def by_with(body=lambda: None):
    with make_tracker():
        body()


def fail():
    raise OutOfMemoryError("again")


handlers = pytest.mark.parametrize("handler", [in_except, in_finally])
endings = pytest.mark.parametrize("train", [by_finish, by_with])


@handlers
@endings
@pytest.mark.parametrize("error", [OutOfMemoryError, KeyboardInterrupt])
def test_a_retry_that_succeeds_is_finished(handler, train, error):
    handler(train, error)
    assert (the_run().status, the_run().console) == ("finished", "")


@handlers
@endings
def test_a_retry_with_an_error_of_its_own_is_failed(handler, train):
    with contextlib.suppress(OutOfMemoryError):
        handler(lambda: train(fail), OutOfMemoryError)
    assert the_run().status == "failed"
    assert "OutOfMemoryError: again" in the_run().console


def test_the_error_fails_the_first_attempt_and_not_the_retry():
    first = make_tracker()
    try:
        fail()
    except OutOfMemoryError:
        first.finish()
        by_finish()
    assert [run.status for run in list_runs()] == ["failed", "finished"]


def test_an_error_older_than_the_one_handled_at_the_start_does_not_count_either():
    in_except(lambda: in_except(make_tracker, KeyError).finish(), OutOfMemoryError)
    assert the_run().status == "finished"


def test_the_older_error_is_freed_and_a_later_one_is_not_taken_for_it():
    try:
        fail()
    except OutOfMemoryError as error:
        older = weakref.ref(error)
        tracker = make_tracker()
    gc.collect()
    is_freed = older() is None  # Its traceback may hold a model.
    in_except(tracker.finish, OutOfMemoryError)
    assert (is_freed, the_run().status) == (True, "failed")
