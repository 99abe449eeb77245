"""Real servers on loopback, and the requests that tests send them."""

import http.client
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from fractions import Fraction
from unittest import mock
from urllib.parse import urlencode, urlsplit

import psutil
import requests
from support import wait_until

from benchmarks.serving import query_for, url_once_ready
from halovae.integrations.server import running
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
    """Yields `halovae serve` once it is ready, with its address as `url`."""
    words = [sys.executable, *launcher, "-m", "halovae", "serve", bundle, "--port=0", "--device=cpu", *flags]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.url = url_once_ready(process)
            yield process
        finally:
            if process.poll() is None:
                for each in (*process.children(recursive=True), process):
                    each.kill()


@contextmanager
def server_thread(vae, token=None, wait=True, **limits):
    """Yields the address of a server in this process, whose VAE a test can watch and hold up."""
    servers, start = [], running._Server.run

    def noting(server, sockets):
        servers.append((server, sockets[0].getsockname()))
        start(server, sockets)

    arguments = (vae, "127.0.0.1", 0, ServerLimits(**LIMITS | limits), token, [], Fraction(24))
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


def metric(url, name):
    found = re.search(rf"^{re.escape(name)} (\S+)$", requests.get(f"{url}/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0
