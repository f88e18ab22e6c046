"""Our speed beside other libraries'. `python -m benchmarks` runs them all."""

from roboc_cli.startup import load_tensorflow

load_tensorflow()
