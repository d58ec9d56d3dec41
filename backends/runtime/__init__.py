"""Compiles, caches and launches our CUDA kernels, for the backends that have any."""
