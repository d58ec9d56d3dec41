"""Serves FlashAttention to programs that load it with Hugging Face's `kernels`.

It wraps the package's public functions. Its own hook, LOCAL_KERNELS, is missing from releases that programs
pin, such as 0.11.7. Like finder.py, this file imports neither torch nor attn_dispatch.
"""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .finder import contents, stand_in

# Each repository, and the interface in contents.HUB that it has.
REPOSITORIES = {
    "kernels-community/flash-attn": "flash_attn2",
    "kernels-community/flash-attn2": "flash_attn2",
    "kernels-community/flash-attn3": "flash_attn3",
    "kernels-community/vllm-flash-attn3": "vllm_flash_attn3",
    "varunneal/flash-attention-3": "flash_attn3",
}


@functools.cache
def _kernel(name: str) -> ModuleType:
    names, interface = contents().HUB[name]
    return stand_in(
        name, names | {"flash_attn_interface": stand_in(f"{name}.flash_attn_interface", interface)}
    )


def _serving(original: Callable[..., Any], answer: Callable[[str], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        # A build that the user has named keeps its place.
        if repo_id in REPOSITORIES and f":{repo_id}=" not in f":{os.environ.get('LOCAL_KERNELS')}":
            return answer(REPOSITORIES[repo_id])
        return original(repo_id, *args, **kwargs)

    return function


def patch_kernels(kernels: ModuleType) -> None:
    names = vars(kernels)
    if "get_local_kernel" not in names:  # Many programs have a module of their own by this name.
        return
    for name in names.keys() & {"get_kernel", "get_locked_kernel", "load_kernel"}:
        names[name] = _serving(names[name], _kernel)
    names["has_kernel"] = _serving(names["has_kernel"], bool)
