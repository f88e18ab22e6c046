"""Find out how robust a classifier is: certificates prove a floor, and attacks give a ceiling."""

from roboc_keras.evaluation.model_files import load_classifier
from roboc_keras.evaluation.pipeline import evaluate
from roboc_keras.evaluation.report import Report

__all__ = ["Report", "evaluate", "load_classifier"]
