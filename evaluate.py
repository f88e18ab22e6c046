"""Measure how robust a classifier is. See `python evaluate.py --help`."""

from roboc_cli.evaluate import run

if __name__ == "__main__":
    run()
