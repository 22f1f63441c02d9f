"""The work behind `jaxbatch inspect`: it opens a path as a source, checks it and describes it."""
