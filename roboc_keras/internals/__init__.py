"""Every private name of Keras, TensorFlow and tensorflow-datasets that we depend on, one module for each.

Any release may change these names. So `requirements.txt` caps the three versions, and
`tests/test_internals.py` must pass before a cap is raised.
"""
