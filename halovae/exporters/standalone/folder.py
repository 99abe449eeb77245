"""Writes a standalone export's folder: the graphs, the two scripts, and a page that says how to use them."""

import shutil
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import jinja2

from halovae._util.files import flush_to_disk, sha256, temporary_name, visible_names, writing
from halovae._util.own_files import check_replaceable, record_own_files
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.folder import Bundle
from halovae.exporters.standalone.commands import commands
from halovae.exporters.standalone.graphs import WEIGHTS_SUFFIX, write_graph

README = "README.md"
_SCRIPTS = ("run.py", "commands.py")
_EXAMPLE_SIZE = (512, 512)


def check_standalone_destination(folder: Path) -> None:
    """Refuses any folder but an empty one, or one that holds an earlier export's files as they were written."""
    check_replaceable(folder, visible_names(folder))


def write_standalone(folder: Path, write_whole_bundle: Callable[[Path], None]) -> None:
    """Makes all files in a hidden folder inside `folder`, and moves them up only once all are whole."""
    is_new = not folder.exists()
    work = temporary_name(folder / "export")
    with writing(folder):
        try:
            write_whole_bundle(work / "bundle")
            paths = _write_files(Bundle(work / "bundle"), work)
            _move_into_place(paths, folder)
        finally:
            shutil.rmtree(work, ignore_errors=True)
            if is_new and folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()


def _write_files(bundle: Bundle, folder: Path) -> list[Path]:
    """Returns the files in the order in which they may appear. A graph comes after its weights."""
    manifest, package = bundle.manifest, files("halovae.exporters.standalone")
    graphs = []
    for name, part in manifest.parts.items():
        graphs += [write_graph(bundle, name, program, folder) for program in part.programs]
    for script in _SCRIPTS:
        (folder / script).write_bytes((package / script).read_bytes())
    template = jinja2.Template((package / f"{README}.jinja").read_text(), trim_blocks=True, keep_trailing_newline=True)
    page = template.render(
        manifest=manifest,
        dtypes=describe_dtypes(manifest.dtypes),
        size=_EXAMPLE_SIZE,
        commands=commands(graphs, *_EXAMPLE_SIZE),
    )
    (folder / README).write_text(page, encoding="utf-8")
    return [*(folder / name for name in (*_SCRIPTS, README)), *folder.glob(f"*{WEIGHTS_SUFFIX}"), *graphs]


def _move_into_place(paths: list[Path], folder: Path) -> None:
    """A graph never lies beside the weights of another export. `run.py` refuses graphs of different exports."""
    for path in paths:
        flush_to_disk(path)
    old = check_replaceable(folder, visible_names(folder))  # again, since an export takes minutes
    new = {path.name: sha256(path) for path in paths}
    record_own_files(folder, {*old.items(), *new.items()})  # both, in case this is killed midway
    for path in paths:
        if path.suffix == WEIGHTS_SUFFIX:
            (folder / path.stem).unlink(missing_ok=True)
        path.replace(folder / path.name)
    for name in old.keys() - new.keys():
        (folder / name).unlink()
    record_own_files(folder, new.items())
