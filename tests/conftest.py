import jax
import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


# The quick subset covers each layer. Every other module is marked as slow.
QUICK_MODULES = {
    "test_arguments",
    "test_merge",
    "test_components",
    "test_contrast",
    "test_density",
    "test_design_product",
    "test_distances",
    "test_functions",
    "test_integrator",
    "test_large_data",
    "test_names",
    "test_numpyro_private",
    "test_options",
    "test_settings",
    "test_solvers",
    "test_variational",
}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem not in QUICK_MODULES:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Hundreds of live executables exhaust the process's memory maps."""
    yield
    jax.clear_caches()
