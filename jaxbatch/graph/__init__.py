"""Lazy graphs: immutable nodes, a table of ops, and one loop that JAX traces."""
