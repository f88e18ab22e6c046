"""The command-line tools. Importing this package loads no TensorFlow."""
