"""Build entry point. The metadata is in pyproject.toml, the dependencies in requirements.txt."""

from setuptools import setup

setup()
