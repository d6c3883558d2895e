"""Compiling kernels, running them on threads, and the vector operations that numba lacks."""
