"""The memory that a plan may count on."""

import pytest
import torch

from halovae._util import devices
from halovae._util.devices import available_bytes

CPU, GIB = torch.device("cpu"), 2**30


def test_idle_blocks_count_only_if_the_request_can_have_them(cuda, monkeypatch):
    stream, own_pool = torch.cuda.Stream(), (0, 7)

    def segment(idle, active=1, stream=0, pool=(0, 0), device=0, is_expandable=False):
        sizes = {"total_size": active + idle, "active_size": active, "is_expandable": is_expandable}
        return {"device": device, "stream": stream, "segment_pool_id": pool, **sizes}

    usable = [
        segment(1, active=0),
        segment(2, stream=stream.cuda_stream),
        segment(4, is_expandable=True),
        segment(8, stream=stream.cuda_stream, pool=own_pool),
    ]
    unusable = [segment(16), segment(32, active=0, pool=(0, 8)), segment(64, active=0, device=1)]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda include_traces: usable + unusable)
    assert available_bytes(torch.device("cuda", 0), stream, own_pool) == cuda.settings.memory + 15


@pytest.mark.gpu
def test_gaps_beside_the_hosts_tensors_do_not_count():
    device, stream = torch.device("cuda", 0), torch.cuda.Stream()
    torch.cuda.empty_cache()
    torch.empty(GIB, dtype=torch.uint8, device=device)
    kept = torch.empty(GIB // 4, dtype=torch.uint8, device=device)  # it splits the idle block
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))  # other tests share the GPU
        assert available_bytes(device, stream) < GIB // 2 < available_bytes(device, torch.cuda.current_stream())
        del kept
        assert available_bytes(device, stream) >= GIB


@pytest.mark.parametrize(
    ("own", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("0::/", "", "memory.max", "memory.current", ""),
        ("5:cpu:/\n4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, own, folder, limit, usage, prefix):
    group = tmp_path / folder
    (group / "step").mkdir(parents=True)
    (group / "step/memory.max").write_text("max\n")
    (group / limit).write_text("1000\n")
    (group / usage).write_text("700\n")
    (group / "memory.stat").write_text(f"anon 550\n{prefix}active_file 100\n{prefix}inactive_file 50\n")
    (tmp_path / "own").write_text(own + "\n")
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    assert available_bytes(CPU) == 450
