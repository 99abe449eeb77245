"""The node pack for ComfyUI. A copy of this file and of `example_workflows` goes into a folder of `custom_nodes`."""

from halovae.integrations.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
