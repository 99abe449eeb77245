"""Reading and writing on a second thread."""

import itertools
import threading

import pytest

from halovae._util.background import read_ahead, write_behind


def test_reading_and_writing_overlap_the_work_between_them():
    fetched, written = threading.Event(), threading.Event()
    main_thread = threading.current_thread()
    seen = []

    def source():
        yield 1
        fetched.set()
        yield 2

    def work():
        for item in read_ahead(source()):
            assert fetched.wait(30)
            yield item
            assert written.wait(30)

    def consume(items):
        assert threading.current_thread() is not main_thread
        for item in items:
            seen.append(item)
            written.set()

    write_behind(consume, work())
    assert seen == [1, 2]


def test_a_consumer_that_fails_stops_the_producer():
    def consume(items):
        next(items)
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="the disk is full"):
        write_behind(consume, itertools.count())


def test_a_producer_that_fails_keeps_the_consumer_from_finishing():
    finished = []

    def produce():
        yield 1
        raise ValueError("no second item")

    with pytest.raises(ValueError, match="no second item"):
        write_behind(lambda items: finished.append(list(items)), produce())
    assert not finished
