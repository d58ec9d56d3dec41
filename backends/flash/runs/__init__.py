"""Kernels for kv_indices that list runs of keys, with which many queries share each read."""
