"""Knowing that the garbage collector has called a finaliser."""

import _thread
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from halovae._util.collector import collector_paused, is_collecting


class Cycle:
    def __init__(self):
        self.itself = self


class Interrupting(Cycle):
    __del__ = _thread.interrupt_main  # a built-in, so the signal is still pending when the collection ends


def test_only_the_thread_that_collects_is_collecting():
    seen = []
    with ThreadPoolExecutor(1) as other_thread, collector_paused():
        other_thread.submit(gc.collect, 0).result()
        weakref.finalize(Cycle(), lambda: seen.extend([is_collecting(), other_thread.submit(is_collecting).result()]))
        gc.collect(0)
        assert not is_collecting()
    assert seen == [True, False]


def test_ctrl_c_during_a_collection_is_not_lost(ctrl_c_raises):
    with collector_paused(), pytest.raises(KeyboardInterrupt):
        gc.collect(0)  # other garbage may have finalisers in Python
        Interrupting()
        gc.collect(0)
    assert not is_collecting()
