"""The interfaces of older research code, as adapters over the rest of jaxbatch."""
