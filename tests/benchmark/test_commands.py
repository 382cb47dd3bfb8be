import pytest

from ata_integrations.benchmark import commands
from ata_integrations.benchmark.setup import Setup
from tests.benchmark.examples import BATCH, SETUP


@pytest.mark.parametrize("name", commands.STARTUP_PROGRAMS)
def test_startup_imports_no_torch(name):
    assert commands.measure_startup(SETUP, name).note.startswith("no torch")


@pytest.mark.slow
def test_ata_server_is_timed_through_its_openai_api(tiny_model_directory):
    with commands.start_ata_server(
        Setup(tiny_model_directory, "float32", "cpu", "float32")
    ) as measure_task:
        measurement = measure_task("serve", BATCH)
    assert (measurement.tokens, measurement.cut, measurement.peak > 2**27) == (10, True, True)
