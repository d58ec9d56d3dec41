"""Maps backends/, csrc/ and configs/ into attn_dispatch, the only top-level name that is installed."""

from setuptools import find_packages, setup

FOLDERS = ("backends", "csrc", "configs")

nested = find_packages(include=[pattern for folder in FOLDERS for pattern in (folder, f"{folder}.*")])

setup(
    packages=find_packages(include=["attn_dispatch", "attn_dispatch.*"])
    + [f"attn_dispatch.{name}" for name in nested],
    package_dir={"attn_dispatch": "attn_dispatch"} | {f"attn_dispatch.{name}": name for name in FOLDERS},
    package_data={"": ["py.typed", "*.toml", "*/*.toml", "*/*.cu", "*/*.cuh"]},
)
