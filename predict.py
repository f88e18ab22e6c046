"""Classify image files. See `python predict.py --help`."""

from roboc_cli.predict import run

if __name__ == "__main__":
    run()
