import signal

import matplotlib
import pytest

from benchmarks import reference

matplotlib.use("Agg")


@pytest.fixture
def reference_data():
    if not reference.FOLDER.is_dir():
        pytest.skip("the wheat and other reference data are not here; see PMNLME_REFERENCE_DATA")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A run in the background inherits an ignored SIGINT, which the tests of interrupts need."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
