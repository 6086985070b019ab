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


@pytest.fixture(scope="session")
def real_model():
    """Its name, once it is in the Hub's cache."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


@pytest.fixture
def large_gpu():
    if torch.cuda.get_device_properties(0).total_memory < 40e9:
        pytest.skip("needs 40 GB")
    yield torch.device("cuda")
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
