"""Which files a data set's inputs name, and what each is called."""

import os
from pathlib import Path

import pytest

from halovae.errors import InputError
from halovae.io.datasets.finding import Finder


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "data/a/1.png",
        "data/a/é 2.PNG",
        "data/a/._1.png",
        "data/b/1.png",
        "data/.cache/1.png",
        "data/b/x.csv",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("data/a/1.txt").write_bytes("a café".encode("cp1252"))


def find(*inputs):
    failures = []
    finder = Finder([Path(path) for path in inputs], {".png"}, failures.append)
    return sorted({str(Path(source).relative_to(finder.common_folder())) for source in finder}), failures


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        (["data"], ["a/1.png", "a/é 2.PNG", "b/1.png"]),
        (["data/a/../b"], ["1.png"]),
        (["data/b/.."], ["a/1.png", "a/é 2.PNG", "b/1.png"]),
        (["data/a/1.png", "data/b"], ["a/1.png", "b/1.png"]),
        (["data/b", "data/b/1.png", "data/b/"], ["1.png"]),
        (["data/a/1.png", "data/a/1.txt", "data/b/x.csv"], ["1.png"]),  # as a shell's pattern gives them
    ],
)
def test_names_mirror_the_tree_below_the_inputs_common_folder(inputs, names):
    assert find(*inputs) == (names, [])


def test_other_files_are_counted():
    finder = Finder([Path("data")], {".png"}, pytest.fail)
    assert len(list(finder)) == 3 and finder.passed_over == {".txt": 1, ".csv": 1}


def test_links_are_followed_but_not_round_a_loop():
    Path("data/b/more").symlink_to("../a")
    Path("data/b/up").symlink_to(".")
    Path("data/b/self").symlink_to("self")
    assert find("data/b") == (["1.png", "more/1.png", "more/é 2.PNG"], [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_list_as_people_save_it(encoding, newline):
    text = 'a/é 2.PNG \n\n# b/gone.png\n"b/1.png"\na/1.txt'
    Path("data/train.txt").write_text(text, encoding, newline=newline)
    assert find("data/train.txt") == (["a/é 2.PNG", "b/1.png"], [])


def test_a_lists_paths_may_be_whole_or_from_the_current_folder():
    Path("data/b/relative.txt").write_text("data/a/1.png\n")
    Path("whole.txt").write_text(f"{Path('data/a/1.png').absolute()}\n{Path('data/b/1.png').absolute()}\n")
    assert find("data/b/relative.txt") == (["data/a/1.png"], [])
    assert find("whole.txt") == (["a/1.png", "b/1.png"], [])


def test_a_listed_path_that_is_missing_or_ambiguous():
    Path("1.png").touch()
    Path("data/a/list.txt").write_text("1.png\ngone.png\né 2.PNG\n", "utf-8")
    names, (ambiguous, missing) = find("data/a/list.txt")
    assert [Path(name).name for name in names] == ["é 2.PNG"]
    assert "could be" in ambiguous and "gone.png" in missing and "no such file" in missing


def test_a_name_that_is_not_text():
    name = os.fsdecode(b"caf\xe9.png")
    Path("data/b", name).touch()
    Path("data/b/list.txt").write_bytes(b"caf\xe9.png\n")
    assert find("data/b/list.txt") == ([name], []) and name in find("data/b")[0]


def test_a_name_that_looks_like_a_comment():
    Path("data/b/#2.png").touch()
    Path("data/b/list.txt").write_text("#2.png\n#1.png\n")
    assert find("data/b/list.txt") == (["#2.png"], [])


def test_a_list_in_two_encodings():
    Path("list.txt").write_bytes("data/a/1.png\n".encode("utf-16") + b"data/b/1.png\n")
    with pytest.raises(InputError, match="only partly in utf-16"):
        find("list.txt")


def test_a_named_input_must_exist():
    with pytest.raises(InputError, match="cannot read dta: No such file"):
        find("data", "dta")
