"""Installs halovae and its nodes into ComfyUI. Run it with the Python that runs ComfyUI, and again to upgrade."""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
PACK = PROJECT / "halovae" / "integrations" / "comfyui"
PACK_NAME = "ComfyUI-halovae"  # not "halovae": some versions of ComfyUI import a pack under its folder's name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="the folder that holds ComfyUI's custom_nodes")
    parser.add_argument("--extras", help="more of halovae's extras, such as build,tensorrt")
    arguments = parser.parse_args()
    custom_nodes = arguments.comfyui.expanduser() / "custom_nodes"
    if not custom_nodes.is_dir():
        parser.error(f"there is no folder {custom_nodes}; name ComfyUI's own folder")
    try:
        torch_version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        parser.error(f"{sys.executable} has no torch, so it is not the Python that runs ComfyUI")

    extras = "export" if arguments.extras is None else f"export,{arguments.extras}"
    # With torch pinned, pip fails where it would otherwise replace the build that suits this GPU.
    pip = subprocess.run([sys.executable, "-m", "pip", "install", f"{PROJECT}[{extras}]", f"torch=={torch_version}"])
    if pip.returncode != 0:
        sys.exit(f"pip has failed, so the nodes are not installed. ComfyUI's torch stays at {torch_version}")

    pack = custom_nodes / PACK_NAME
    shutil.copytree(PACK / "example_workflows", pack / "example_workflows", dirs_exist_ok=True)
    shutil.copy(PACK / "__init__.py", pack)
    print(f"the nodes are in {pack}; restart ComfyUI")


if __name__ == "__main__":
    main()
