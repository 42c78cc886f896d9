"""Kernels that numba compiles. Each is tested against a plain definition in torch."""
