"""From bytes to arrays, with a module for each file format."""
