import os
import tempfile

import pytest
import torch

# Before narrowcast is imported, so that the tests neither read nor write the user's table.
_folder = tempfile.TemporaryDirectory()
os.environ["NARROWCAST_TUNING"] = os.path.join(_folder.name, "tuning.json")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
