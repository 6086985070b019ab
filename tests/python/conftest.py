import os
import tempfile

# Before torch is imported. Workers that share cores would spin on each other's threads, seven times slower.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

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


@pytest.fixture(params=["torch", "operators"])
def cpu_products(request, monkeypatch):
    """CPU products run in torch. This also sends them the way that a GPU's go, to the scalar reference."""
    if request.param == "operators":
        monkeypatch.setattr("narrowcast._functions.linear._runs_in_torch", lambda a: False)
        monkeypatch.setattr("narrowcast._core.prepack._prepacking_helps", lambda w: not w.data.is_meta)


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the markers
def pytest_collection_modifyitems(items):
    for item in items:
        if "large_gpu" in item.fixturenames:
            item.add_marker("large")

    def repeats(item):
        """On a GPU, both of those ways are the same."""
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return item.get_closest_marker("gpu") and parameters.get("cpu_products") == "operators"

    items[:] = [item for item in items if not repeats(item)]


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
