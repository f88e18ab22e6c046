"""Studies that print a table and write a CSV and a plot. Each runs as `python -m experiments.NAME`."""

from roboc_cli.startup import load_tensorflow

load_tensorflow()
