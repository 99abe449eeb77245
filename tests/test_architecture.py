"""The import rules between the package's parts."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import halovae

PACKAGE = Path(halovae.__file__).parent
SHARED = {"bundle": "bundle/*.py"} | {
    name: f"{name}.py" for name in ("engines", "errors", "files", "manifest", "traits", "units")
}
FAMILIES = ["autoencoder_kl", "minimax_h3", "seedvr2", "wan"]


def imports(pattern):
    found = set()
    for path in PACKAGE.glob(pattern):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0
                found |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert found
    return found


def own_parts(names):
    return {name.split(".")[1] for name in names if name.startswith("halovae.")}


def test_the_runtime_imports_neither_models_nor_exporters():
    assert own_parts(imports("runtime/**/*.py")) <= {"runtime", *SHARED}
    assert all(own_parts(imports(pattern)) <= {*SHARED} for pattern in SHARED.values())


def test_models_know_nothing_of_graphs_engines_or_groups():
    names = imports("models/*.py")
    assert own_parts(names) <= {"models", "errors", "traits"}
    assert not [
        name for name in names if name.startswith(("onnx", "tensorrt", "polygraphy", "torch.distributed", "diffusers"))
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_imports_a_family(family):
    assert not [name for name in imports("**/*.py") if name.startswith(f"halovae.models.{family}")]


def test_a_serving_host_needs_only_one_backend(exported):
    absent = [
        "onnx",
        "onnx_ir",
        "triton",
        "onnxscript",
        "einops",
        "polygraphy",
        "diffusers",
        "av",
        "PIL",
        "halovae.models",
        "halovae.exporters",
    ]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import halovae, torch;"
        "print(halovae.load(sys.argv[1], device='cpu').decode(torch.ones(1, 4, 2, 2)).shape)"
    )
    done = subprocess.run([sys.executable, "-c", program, exported(whole=True)], capture_output=True, text=True)
    assert done.stdout.strip() == "torch.Size([1, 3, 16, 16])", done.stderr
