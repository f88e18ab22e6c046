"""Train a robust classifier. See `python train.py --help`."""

from roboc_cli.train import run

if __name__ == "__main__":
    run()
