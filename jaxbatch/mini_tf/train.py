"""`tf.train`: optimizers and checkpoints."""

from jaxbatch.mini_tf.optimizers import (
    AdagradOptimizer,
    AdamOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    RMSPropOptimizer,
)
from jaxbatch.mini_tf.saving import Saver, get_checkpoint_state, latest_checkpoint
from jaxbatch.mini_tf.unsupported import refuse_names

__all__ = [
    "AdagradOptimizer", "AdamOptimizer", "GradientDescentOptimizer", "MomentumOptimizer",
    "RMSPropOptimizer", "Saver", "get_checkpoint_state", "latest_checkpoint",
]  # fmt: skip
__getattr__ = refuse_names("tf.train")
