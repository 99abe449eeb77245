"""What the server's benchmarks and tests share: a real `halovae serve`, and requests to it."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import requests
import torch
from torch import Tensor

from halovae.bundle.dtypes import dtype_name

BYTE_FRAMES = {"output_type": "pt", "partial_postprocess": True}


class Server(NamedTuple):
    process: psutil.Popen
    url: str


@contextmanager
def started_server(bundles: Sequence[str], flags: Sequence[str]) -> Iterator[Server]:
    """Yields it once it is ready. At the end it must drain, and exit with 0."""
    words = [sys.executable, "-m", "halovae", "serve", *bundles, "--port=0", *flags]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        url = url_once_ready(process)
        news = (line for line in process.stderr if not is_a_request_line(line))
        threading.Thread(target=sys.stderr.writelines, args=(news,), daemon=True).start()
        try:
            yield Server(process, url)
        finally:
            process.terminate()
        if process.wait() != 0:
            sys.exit(f"the server ended with code {process.returncode}")


def is_a_request_line(line: str) -> bool:
    return line.startswith("time=")


def url_once_ready(process: psutil.Popen) -> str:
    """Reads a server's log until it is ready, and returns its address."""
    printed = ""
    while not printed.endswith("ready\n"):
        line = process.stderr.readline()
        if not line:
            raise RuntimeError(f"the server ended before it was ready:\n{printed}")
        printed += line
    (url,) = re.findall(r"listening on (\S+)", printed)
    return str(url)


def metric(url: str, name: str) -> float:
    """Returns a figure by its name and labels. One that has counted nothing yet is absent, and so 0."""
    found = re.search(rf"^{re.escape(name)} (\S+)$", requests.get(f"{url}/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


def query_for(x: Tensor, **parameters: Any) -> dict[str, Any]:
    return {"shape": list(x.shape), "dtype": dtype_name(x.dtype), **parameters}


def post(url: str, x: Tensor, **parameters: Any) -> requests.Response:
    """Returns as soon as the answer's headers have come."""
    return requests.post(url, x.numpy().tobytes(), params=query_for(x, **parameters), stream=True)


def tensor_in(answer: requests.Response) -> Tensor:
    answer.raise_for_status()
    values = torch.frombuffer(bytearray(answer.content), dtype=getattr(torch, answer.headers["dtype"]))
    return values.view(json.loads(answer.headers["shape"]))
