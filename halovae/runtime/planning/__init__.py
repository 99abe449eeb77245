"""Deciding how a request runs. Nothing here touches a tensor."""
