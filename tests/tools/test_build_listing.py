"""What `halovae inspect` says of a bundle's builds."""

import json

from trt_support import RTX

import halovae
from halovae._util.quantities import format_bytes
from halovae.cli import main
from halovae.tools.inspect import describe


def inspect(capsys, path, *flags):
    assert main(["inspect", str(path), *flags]) == 0
    return capsys.readouterr().out


def test_each_build_with_its_size_and_whether_it_covers(built, capsys):
    engine_bytes = sum(path.stat().st_size for path in built.glob("engines/*/*.engine"))
    halovae.build(built, backend=RTX, max_size=(16, 48))
    wide, tall = json.loads(inspect(capsys, built, "--size", "30x20", "--json"))["builds"]
    assert (tall["disk_bytes"], tall["covers_size"], wide["covers_size"]) == (engine_bytes, True, False)
    assert (built / tall["record"]).is_file() and tall["command"].endswith("--max-size 32x24 --memory 1GiB")

    text = inspect(capsys, built, "--size", "30x20")
    assert "engines: 1 build covers 30x20" in text
    assert f"32x24 on 1 x Ampere or later: {format_bytes(engine_bytes)} on disk, covers it" in text
    assert "on disk, too small" in text
    assert "engines: 2 builds cover 16x16" in inspect(capsys, built, "--size", "16x16")
    assert "engines: no build covers 32x48" in inspect(capsys, built, "--size", "32x48")


def test_a_build_that_cannot_run_covers_nothing(built, exported):
    next(built.glob("engines/*/*.engine")).unlink()
    (build,) = describe(built, (8, 8))["builds"]
    assert (build["problem"], build["covers_size"]) == ("some engines are missing", False)
    (built / "manifest.json").write_bytes((exported() / "manifest.json").read_bytes())
    (build,) = describe(built, (8, 8))["builds"]
    assert (build["problem"], build["covers_size"]) == ("for an earlier export", False)


def test_whose_memory_is_counted(built):
    def counted_for(size, backend=None):
        return describe(built, size, backend=backend)["counted_for"]

    assert counted_for((32, 24)) == counted_for((8, 8), RTX)
    assert counted_for((32, 24)).startswith(f"the engines of {RTX}")
    assert counted_for((32, 24), "torch") == "torch"
    assert counted_for((32, 24), "tensorrt").endswith("no tensorrt build covers this size")
    assert counted_for((64, 64)).startswith("a backend that fuses nothing")
