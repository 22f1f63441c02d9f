"""From the data you already have to fixed-shape, masked, sharded batches in a jitted JAX step."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in `__init__.pyi`. Each is imported on first use, so that the command
# and the worker processes start without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
