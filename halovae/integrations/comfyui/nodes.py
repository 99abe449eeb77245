"""The two nodes. They import ComfyUI and the exporter only when they are used."""

from pathlib import Path
from typing import Any

from halovae.bundle.dtypes import EXPORT_DTYPES
from halovae.bundle.folder import MANIFEST
from halovae.errors import BundleError, optional_dependencies
from halovae.runtime.backends.names import BACKEND_NAMES

_AUTO = "auto"
_BUNDLES = "halovae"  # the folder within ComfyUI's `models`

_RUN_INPUTS = {
    "backend": (
        [_AUTO, *BACKEND_NAMES],
        {"tooltip": "auto takes the fastest that is ready. A TensorRT backend builds the engines that it needs."},
    ),
    "gpus": ("INT", {"default": 1, "min": 1, "max": 64, "tooltip": "The GPUs that share each frame."}),
    "memory": (
        "FLOAT",
        {"default": 0.0, "min": 0.0, "max": 1024.0, "step": 0.5, "tooltip": "GiB on each GPU. 0 is whatever is free."},
    ),
}


def _load_options(backend: str, gpus: int, memory: float) -> dict[str, Any]:
    return {
        "backend": None if backend == _AUTO else backend,
        "gpus": gpus,
        "memory": None if memory == 0 else int(memory * 2**30),
    }


class AccelerateVAE:
    CATEGORY = "halovae"
    DESCRIPTION = "Runs a VAE with halovae. It is exported once, and checked against the original."
    FUNCTION = "accelerate"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        dtype = ([_AUTO, *EXPORT_DTYPES], {"tooltip": "auto measures what each part needs; on a CPU it is float32."})
        return {"required": {"vae": ("VAE",), **_RUN_INPUTS, "dtype": dtype}}

    def accelerate(
        self, vae: Any, backend: str = _AUTO, gpus: int = 1, memory: float = 0.0, dtype: str = _AUTO
    ) -> tuple[Any]:
        with optional_dependencies():
            from halovae.integrations.comfyui.vae import accelerated
        return (accelerated(vae, None if dtype == _AUTO else dtype, _load_options(backend, gpus, memory)),)


class LoadBundle:
    CATEGORY = "halovae"
    DESCRIPTION = f"Loads a bundle that `halovae export` has written into models/{_BUNDLES}."
    FUNCTION = "load"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"bundle": (sorted(_bundles()),), **_RUN_INPUTS}}

    @classmethod
    def IS_CHANGED(cls, bundle: str, **options: Any) -> int:
        """Returns the time of the last export. ComfyUI runs the node again when it changes."""
        return (_bundle_path(bundle) / MANIFEST).stat().st_mtime_ns

    def load(self, bundle: str, backend: str = _AUTO, gpus: int = 1, memory: float = 0.0) -> tuple[Any]:
        with optional_dependencies():
            from halovae.integrations.comfyui.vae import from_bundle
        return (from_bundle(_bundle_path(bundle), _load_options(backend, gpus, memory)),)


def _bundles() -> dict[str, Path]:
    """Returns the bundles by name: those in `models/halovae`, and in any folder that extra_model_paths.yaml adds."""
    import folder_paths

    folder_paths.add_model_folder_path(_BUNDLES, str(Path(folder_paths.models_dir, _BUNDLES)))
    found: dict[str, Path] = {}
    for folder in folder_paths.get_folder_paths(_BUNDLES):
        for manifest in Path(folder).glob(f"*/{MANIFEST}"):
            found.setdefault(manifest.parent.name, manifest.parent)
    return found


def _bundle_path(name: str) -> Path:
    """Looks a bundle up by name. A workflow can hold any text, so that is never joined to a path."""
    bundles = _bundles()
    if name not in bundles:
        raise BundleError(
            f"ComfyUI's models/{_BUNDLES} has no bundle {name!r}; "
            f"make one with `halovae export SOURCE -o models/{_BUNDLES}/NAME`"
        )
    return bundles[name]


NODE_CLASS_MAPPINGS = {"HalovaeAccelerateVAE": AccelerateVAE, "HalovaeLoadBundle": LoadBundle}
NODE_DISPLAY_NAME_MAPPINGS = {
    "HalovaeAccelerateVAE": "Accelerate VAE (halovae)",
    "HalovaeLoadBundle": "Load VAE Bundle (halovae)",
}
