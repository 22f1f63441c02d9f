"""Decodes, crops and resizes pictures."""
