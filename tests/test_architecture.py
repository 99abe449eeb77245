"""The rules between the package's layers. Imports inside functions count too."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from kernel_runners import interpreting

import halovae
from halovae.models.registry import families

ROOT = Path(halovae.__file__).parents[1]

# What each layer may import, besides itself.
BASE = {"errors", "_util"}
LAYERS = {
    "errors": set(),
    "_util": {"errors"},
    "bundle": BASE,
    "demo": BASE,
    "models": {*BASE, "bundle.traits"},
    "nn": {"errors", "bundle.traits", "models"},
    "exporters": {*BASE, "bundle", "models"},
    "runtime": {*BASE, "bundle"},
    "engines": {*BASE, "bundle", "runtime.planning", "runtime.backends"},
    "io": {*BASE, "bundle", "runtime"},
    "integrations": {*BASE, "bundle", "models", "exporters", "runtime", "engines", "io"},
    "tools": {*BASE, "bundle", "demo", "models", "exporters", "runtime", "io"},
}
ON_TOP = {"__init__", "__main__", "cli"}  # they may import any layer


def read_modules(*folders):
    """Each module's syntax tree, by its dotted name. A package's own file is named `__init__`."""
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


MODULES = read_modules("halovae")


def imports(tree):
    """The dotted name of all that a module imports: modules, and the names in them."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def defining_module(name):
    while name not in MODULES and f"{name}.__init__" not in MODULES:
        name = name.rpartition(".")[0]
    return name if name in MODULES else f"{name}.__init__"


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def imports_within(package):
    found = {(module, name) for module, tree in MODULES.items() if is_within(module, package) for name in imports(tree)}
    assert found
    return found


EDGES = {(module, defining_module(name)) for module, name in imports_within("halovae") if is_within(name, "halovae")}


def test_every_folder_is_a_known_layer():
    assert {module.split(".")[1] for module in MODULES} == LAYERS.keys() | ON_TOP


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = [f"halovae.{name}" for name in (layer, *LAYERS[layer])]
    used = {(module, target) for module, target in EDGES if is_within(module, f"halovae.{layer}")}
    assert {
        (module, target) for module, target in used if not any(is_within(target, name) for name in allowed)
    } == set()


def find_cycle(edges):
    """An import counts between two children, files or folders, of the deepest folder that holds both its ends."""
    graph = defaultdict(set)
    for source, target in edges:
        source, target = source.split("."), target.split(".")
        depth = next((i for i, (a, b) in enumerate(zip(source, target, strict=False), 1) if a != b), None)
        if depth is not None:
            graph[".".join(source[:depth])].add(".".join(target[:depth]))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_modules_or_folders_import_each_other_in_a_cycle():
    assert find_cycle(EDGES) is None
    assert set(find_cycle([("p.a.x", "p.b.y"), ("p.b.z", "p.a.w")])) == {"p.a", "p.b"}  # and the check can tell


def test_planning_touches_no_tensor():
    assert [found for found in imports_within("halovae.runtime.planning") if is_within(found[1], "torch")] == []


def test_models_know_nothing_of_graphs_engines_or_groups():
    foreign = ("onnx", "tensorrt", "polygraphy", "torch.distributed", "diffusers")
    assert [found for found in imports_within("halovae.models") if found[1].startswith(foreign)] == []


def test_nothing_imports_a_family():
    """The registry finds them, so a new family needs no line in this test or in any other module."""
    in_folder = {module for module in MODULES if is_within(module, "halovae.models.families")}
    registered = {kind.__module__ for kind in families().values()}
    assert len(registered) >= 4 and all(defining_module(module) in in_folder for module in registered)
    assert [(module, target) for module, target in EDGES if target in in_folder and module not in in_folder] == []


def private_accesses(tree):
    """Each `x._name`, unless x is the object or class whose method it is in."""
    for node in ast.walk(tree):
        is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if is_private and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr


def test_only_the_runtime_uses_a_private_member_of_the_vae(bundle):
    with halovae.load(bundle, device="cpu") as vae:
        private = {name for name in dir(vae) if name.startswith("_")}
    assert private & set(private_accesses(ast.parse("self.vae._executor.device")))  # the check can tell
    for module, tree in read_modules("halovae", "scripts", "benchmarks").items():
        if not is_within(module, "halovae.runtime"):
            assert private & set(private_accesses(tree)) == set(), module


def test_a_serving_host_needs_only_one_backend(exported):
    absent = ["onnx", "onnx_ir", "triton", "onnxscript", "einops", "polygraphy", "diffusers", "av", "PIL"]
    absent += ["halovae.models", "halovae.exporters", "halovae.engines", "halovae.tools"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import halovae, torch;"
        "print(halovae.load(sys.argv[1], device='cpu').decode(torch.ones(1, 4, 2, 2)).shape)"
    )
    done = subprocess.run([sys.executable, "-c", program, exported(whole=True)], capture_output=True, text=True)
    assert done.stdout.strip() == "torch.Size([1, 3, 16, 16])", done.stderr


def test_only_one_module_handles_signals():
    importers = {module for module, name in imports_within("halovae") if is_within(name, "signal")}
    assert importers == {"halovae._util.signals"}


def test_the_runtime_has_at_most_30_files_besides_its_backends():
    runtime = [module for module in MODULES if is_within(module, "halovae.runtime")]
    assert 0 < len([module for module in runtime if not is_within(module, "halovae.runtime.backends")]) <= 30


@pytest.mark.parametrize("backend", ["onnxruntime", "torch", "triton"])
def test_a_warm_decode_crosses_at_most_30_files(bundle, backend):
    files, latents = set(), torch.ones(1, 4, 1, 1)
    with interpreting(False), halovae.load(bundle, backend=backend, device="cpu") as vae:
        vae.decode(latents)
        sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
        try:
            vae.decode(latents)
        finally:
            sys.setprofile(None)
    assert 10 < len([file for file in files if file.is_relative_to(ROOT / "halovae")]) <= 30
