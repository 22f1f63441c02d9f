"""`tf.train.Example`s: their wire format, the files that hold them, and TFDS's folders."""
