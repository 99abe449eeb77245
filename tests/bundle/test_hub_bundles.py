"""A bundle on the hub. The hub's real client talks to a small stand-in for the hub, on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest
from support import TINY, error, noise

import halovae
from halovae.cli import main
from halovae.errors import BundleError, CheckpointError
from halovae.models import load_model
from halovae.models.checkpoints.readers import read_checkpoint

COMMIT = "5ca1e" * 8
Z = noise(1, 4, 2, 2, 2)


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `server.root` as the repository owner/vae."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        self.server.agents.append(self.headers["User-Agent"])
        content = self.content(unquote(urlsplit(self.path).path))
        self.send_response(404 if content is None else 200)
        content = content or b""
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return content

    def content(self, path):
        root = self.server.root
        files = {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}
        if path.startswith("/api/models/owner/vae/tree"):
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return json.dumps(listed).encode()
        if path.startswith("/api/models/owner/vae"):
            siblings = [{"rfilename": name} for name in files]
            return json.dumps({"id": "owner/vae", "sha": COMMIT, "siblings": siblings}).encode()
        return files.get(re.sub(r"/owner/vae/resolve/\w+/", "", path))

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(exported, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path / "repository"
        shutil.copytree(exported(whole=True, parts=("decoder",)), server.root / "float32")
        (server.root / "transformer.safetensors").write_bytes(b"large")
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(url).model_info)
        server.agents = []
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_load_and_the_commands_take_a_hub_id_and_work_offline_afterwards(model, hub, tmp_path, monkeypatch, capsys):
    with halovae.load("owner/vae/float32@v1", device="cpu") as vae:
        assert error(vae.decode(Z), model.decode(Z)) < 1e-4
    assert not list((tmp_path / "cache").rglob("transformer*"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert main(["inspect", "owner/vae/float32@v1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["family"] == "seedvr2"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/vae", "owner/vae has no manifest.json; make a bundle with `halovae export owner/vae -o BUNDLE`"),
        ("owner/other", "owner/other is no local path, and the hub does not give it"),
        ("repository/float16", "repository/float16 does not exist"),  # its first folder is local
        ("./owner/vae", "./owner/vae does not exist"),
        ("owner/vae/../../x", "does not exist"),
    ],
)
def test_what_is_no_bundle_on_the_hub(hub, name, message):
    with pytest.raises(BundleError, match=message):
        halovae.load(name)


@pytest.mark.parametrize("how", ["HF_HUB_OFFLINE", "no connection"])
def test_a_checkpoint_that_was_fetched_is_read_offline(model, hub, monkeypatch, how):
    shutil.copy(TINY, hub.root / "vae.safetensors")
    assert load_model("owner/vae").fingerprint() == model.fingerprint()
    halovae.load("owner/vae/float32", device="cpu").close()  # with this, the client knows of files that it lacks
    assert hub.agents and not any("torch/" in agent or "agent/" in agent for agent in hub.agents)
    if how == "HF_HUB_OFFLINE":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    else:
        monkeypatch.setattr(huggingface_hub, "model_info", mock.Mock(side_effect=ConnectionError()))
    checkpoint = read_checkpoint("owner/vae")
    assert checkpoint.revision == COMMIT and load_model("owner/vae").fingerprint() == model.fingerprint()
    with pytest.raises(CheckpointError, match="the hub does not give it"):
        load_model("owner/other")
