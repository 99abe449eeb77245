"""Replacing a folder as a whole."""

import pytest

from halovae._util import files


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_is_replaced_and_nothing_is_left_beside_it(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(files, "_swap", lambda a, b: False)
    folder = tmp_path / "bundle"
    for name in ("old", "new"):
        with files.atomic_folder(folder) as partial:
            (partial / name).touch()
        assert sorted(tmp_path.rglob("*")) == [folder, folder / name]
