"""Records what TensorFlow gives for the programs beside it, as tests/data/tensorflow.json.

In an environment of its own, from the repository's root:

    pip install tensorflow-cpu
    pip install --no-deps tf-keras  # which has tf.layers
    python -m tests.mini_tf.record
"""

import json
import os
from pathlib import Path

from tests.mini_tf import beginner_programs, programs, sparse_programs


def main():
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    record = {"version": tf.__version__}
    for program in [
        *programs.CURVES,
        *beginner_programs.CURVES,
        beginner_programs.by_name,
        programs.wide_values,
        programs.default_starts,
        programs.default_names,
        programs.expressions,
        sparse_programs.sparse_updates,
    ]:
        with tf.Graph().as_default():
            result = program(tf)
        record |= result if isinstance(result, dict) else {program.__name__: result}
    lines = [
        f"{json.dumps(key)}: {json.dumps(item, default=float)}" for key, item in record.items()
    ]
    path = Path(__file__).parent.parent / "data" / "tensorflow.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
