"""From bytes to arrays, with a folder for each family of file formats."""
