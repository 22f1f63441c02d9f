"""Utilities that run on the host and know about JAX arrays."""
