import pytest

from tests.evaluation.support import Apply, linear


@pytest.fixture(scope="session")
def bounded():
    return linear()


@pytest.fixture(scope="session")
def unbounded():
    """Shared, so that each attack is traced for it once."""
    return linear(Apply(lambda images: images))
