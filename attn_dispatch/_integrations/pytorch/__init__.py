"""Serves the attention functions of torch itself."""

from ..sdpa import patch_sdpa


def patch_torch() -> None:
    """Serve all of torch's attention functions from now on, as `attn-dispatch run` does."""
    patch_sdpa()
