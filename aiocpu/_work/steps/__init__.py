"""Chains of dependent kernels. README.md explains how a compiled one runs without the GIL."""
