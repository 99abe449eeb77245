"""What belongs to the whole process: VAEs on other threads share it, and a fork inherits it."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from halovae._util.devices import full_precision
from halovae.errors import BackendError
from halovae.runtime.backends.tensorrt.library import logger_for
from halovae.runtime.backends.tensorrt.runtime import EngineRuntime


def test_tf32_stays_off_until_the_last_thread_is_done():
    setting = torch.backends.cudnn.conv
    assert setting.fp32_precision == "tf32"
    has_entered, may_look = threading.Event(), threading.Event()

    def second_vae():
        with full_precision():
            has_entered.set()
            assert may_look.wait(10)
            return setting.fp32_precision

    with ThreadPoolExecutor(1) as thread:
        with full_precision():
            seen = thread.submit(second_vae)
            assert has_entered.wait(10)
        may_look.set()
    assert (seen.result(), setting.fp32_precision) == ("ieee", "tf32")


def test_tensorrts_errors_stay_with_the_thread_that_caused_them(fake_tensorrt):
    trt = pytest.importorskip("tensorrt_rtx")
    ours, theirs = EngineRuntime("ours", trt), EngineRuntime("theirs", trt)

    def fail(reason):
        logger_for(trt).log(trt.ILogger.Severity.ERROR, reason)

    def let_another_thread_fail():
        with ThreadPoolExecutor(1) as thread, pytest.raises(BackendError, match=r"run: their reason$"):
            thread.submit(theirs.call, "run", fail, "their reason").result()

    def fail_and_let_another_thread_fail():
        fail("our reason")
        let_another_thread_fail()

    ours.call_checking_log("run", let_another_thread_fail)
    with pytest.raises(BackendError, match=r"run: our reason$"):
        ours.call("run", fail_and_let_another_thread_fail)


FORKING_HOST = """
import os, signal, sys, threading
import torch
import halovae

torch.set_num_threads(2)  # so that each session has a thread, which a fork lacks
z = torch.ones(1, 4, 2, 2, 2)
vae = halovae.load(sys.argv[1], backend="onnxruntime", device="cpu")
expected = vae.decode(z)

def in_a_fork(act):
    if os.fork() == 0:
        signal.alarm(20)
        torch.set_num_threads(1)  # torch's own pool of threads does not survive a fork
        try:
            print(act(), flush=True)
        except halovae.HalovaeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

def fork_on_another_thread(done, total):
    if done == 1:
        thread = threading.Thread(target=in_a_fork, args=[vae.close])
        thread.start()
        thread.join()

in_a_fork(vae.close)
in_a_fork(lambda: (torch.equal(vae.decode(z), expected), vae.close()))
print(torch.equal(vae.decode(z, progress=fork_on_another_thread), expected))
"""


def test_a_fork_can_use_and_close_an_idle_vae_and_is_refused_a_busy_one(exported):
    bundle = exported(whole=True, parts=("decoder",))
    done = subprocess.run([sys.executable, "-c", FORKING_HOST, bundle], capture_output=True, text=True)
    closed, used, busy, parent = done.stdout.splitlines()
    assert (closed, used, parent) == ("None", "(True, None)", "True") and "after the fork" in busy
