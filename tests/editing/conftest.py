import pytest

from tests.support.editing import saved


@pytest.fixture
def config(folder_location):
    return saved(folder_location)
