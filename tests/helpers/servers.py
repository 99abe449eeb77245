"""Real servers on loopback, and the requests that tests send them."""

import http.client
import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from fractions import Fraction
from unittest import mock
from urllib.parse import urlencode, urlsplit

import psutil
import requests
import torch
from support import wait_until

from benchmarks.serving import is_a_request_line, metric, query_for, url_once_ready
from halovae.integrations.server import running
from halovae.integrations.server.bundles import Bundles
from halovae.integrations.server.limits import ServerLimits

LIMITS = {
    "max_body": 100_000,
    "max_answer": 2_000_000,
    "max_size": (32, 64),
    "max_frames": 200,
    "max_queue": 3,
    "client_timeout": 60,
    "drain_timeout": 60,
}


@contextmanager
def server_process(bundle, *flags, launcher=()):
    """Yields `halovae serve` once it is ready, with its address as `url`. Further bundles go first among the flags.

    Once it has ended, `log()` returns its later lines, and `news()` those of them that are not about a request.
    """
    words = [sys.executable, *launcher, "-m", "halovae", "serve", "--port=0", "--device=cpu", bundle, *flags]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        try:
            process.url = url_once_ready(process)
            process.log = reader.submit(process.stderr.readlines).result  # a full pipe would hold the server up
            process.news = lambda: "".join(line for line in process.log() if not is_a_request_line(line))
            yield process
        finally:
            if process.poll() is None:
                for each in (*process.children(recursive=True), process):
                    each.kill()


@contextmanager
def server_thread(vae, token=None, wait=True, **limits):
    """Yields the address of a server in this process, whose VAE a test can watch and hold up. It also takes Bundles."""
    bundles = vae if isinstance(vae, Bundles) else Bundles({"": vae})
    servers, start = [], running._Server.run

    def noting(server, sockets):
        servers.append((server, sockets[0].getsockname()))
        start(server, sockets)

    arguments = (bundles, "127.0.0.1", 0, ServerLimits(**LIMITS | limits), token, {}, Fraction(24))
    thread = threading.Thread(target=running.serve, args=arguments)
    with mock.patch.object(running._Server, "run", noting):
        thread.start()
        wait_until(lambda: servers)
    ((server, (host, port)),) = servers
    url = f"http://{host}:{port}"
    try:
        if wait:
            wait_until(lambda: requests.get(f"{url}/health").ok)
        yield url
    finally:
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive()


def post(url, x, **parameters):
    return requests.post(url, x.numpy().tobytes(), params=query_for(x, **parameters))


def begin(url, x, send_body=True, headers=None, **parameters):
    """Sends a request, and returns its connection without waiting for the answer."""
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.hostname, address.port, timeout=60)
    connection.putrequest("POST", f"{address.path}?{urlencode(query_for(x, **parameters), doseq=True)}")
    for name, value in (headers or {"Content-Length": x.nbytes}).items():
        connection.putheader(name, value)
    connection.endheaders(x.numpy().tobytes() if send_body else None)
    return connection


def wait_for_requests(url, count):
    wait_until(lambda: metric(url, "halovae_queue_length") == count)


@contextmanager
def held_up(vae, at_chunk=0):
    """The VAE stops at this chunk until `go_on` is set. It yields that event, and the chunks that have begun."""
    go_on, chunks = threading.Event(), set()

    def hook(step):
        chunks.add(step.chunk)
        if step.chunk >= at_chunk:
            assert go_on.wait(60)

    with vae.trace(hook):
        try:
            yield go_on, chunks
        finally:
            go_on.set()


def refusal(connection):
    with closing(connection):
        answer = connection.getresponse()
        return answer.status, json.load(answer)["error"]


def tensor_from(connection):
    with closing(connection):
        answer = connection.getresponse()
        content = bytearray(answer.read())
    assert answer.status == 200, content
    values = torch.frombuffer(content, dtype=getattr(torch, answer.headers["dtype"]))
    return values.view(json.loads(answer.headers["shape"]))


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()
