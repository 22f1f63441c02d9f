"""Flat token files and token shards."""
