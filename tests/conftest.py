import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from msa_core.checkpoint import Checkpoint
from msa_core.errors import Unavailable
from msa_server.gateway.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.cluster import start_cluster

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MSA_")]:
            patch.delenv(name)
        patch.setenv("MSA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MSA_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer(tiny.checkpoint())


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct, downloaded once into the hub's cache."""
    try:
        return Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    except Unavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
async def loaded(tmp_path_factory):
    """Two shards over gRPC, holding the tiny corpus. Tests may add banks, and leave `default` as it is."""
    async with start_cluster(tmp_path_factory.mktemp("loaded"), shards=2, corpus=tiny.CORPUS) as cluster:
        yield cluster
