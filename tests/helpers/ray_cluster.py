"""A Ray cluster of two nodes on this machine, which talks to nothing but itself."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_PROGRAM = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""

# Every Python process of the cluster starts with this, in case another version of Ray has other habits.
_GUARD = """
import os, sys

def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", "::1", "localhost"):
            with open(os.path.join(os.path.dirname(__file__), "other_hosts"), "a") as log:
                print(host, file=log)
            raise OSError("the tests' cluster stays on loopback")

sys.addaudithook(refuse_other_hosts)
"""


class RayCluster(NamedTuple):
    address: str
    environment: dict  # for the programs that join it
    process: psutil.Process

    def workers(self):
        """Returns the processes of Ray Data's actors."""
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if "MapWorker" in " ".join(child.cmdline()):
                    found.append(child)
        return found


@contextmanager
def ray_cluster():
    with tempfile.TemporaryDirectory(prefix="ray-") as home:  # short, since it holds sockets
        # Without this file, Ray asks the clouds' metadata services where it is, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "sitecustomize.py").write_text(_GUARD)
        other_hosts = Path(home, "other_hosts")
        other_hosts.touch()
        environment = os.environ | {
            "HOME": home,
            "PYTHONPATH": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it would report that they are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it on loopback
            "RAY_AUTH_MODE": "token",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", _PROGRAM], env=environment, **pipes) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:"), "the cluster did not start"
            yield RayCluster(address, environment, psutil.Process(process.pid))
        assert other_hosts.read_text() == ""
