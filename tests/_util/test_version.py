"""The version tells releases apart. Bundles record it, and `accelerate`'s cache has it in its key."""

import re
from pathlib import Path

import halovae
from halovae.bundle.manifest import FORMAT

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", CHANGELOG, re.MULTILINE))
FIRST_VERSION_BY_FORMAT = {2: "0.1.0", 3: "0.2.0"}  # format 1 came before the first release


def numbers(version):
    return tuple(map(int, version.split(".")))


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"^## (.*)", CHANGELOG, re.MULTILINE)
    assert versions[0] == halovae.__version__
    assert versions == sorted(set(versions), key=numbers, reverse=True)


def test_each_bundle_format_came_with_a_version_of_its_own():
    assert list(FIRST_VERSION_BY_FORMAT) == list(range(2, FORMAT + 1))
    versions = list(FIRST_VERSION_BY_FORMAT.values())
    assert versions == sorted(set(versions), key=numbers)
    for bundle_format, version in FIRST_VERSION_BY_FORMAT.items():
        assert f"format {bundle_format}" in SECTIONS[version]
