import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from msa_core.checkpoint import Checkpoint
from msa_core.errors import Unavailable
from msa_core.kernels import library
from msa_core.kernels.library import kernels, usable_builds
from msa_server.gateway.maintenance import keeper
from msa_server.gateway.text.tokenizer import Tokenizer
from prefill_node.adapted.encoders import Encoders
from prefill_node.encoding import ingest
from tests import stand_in
from tests.support import tiny
from tests.support.cluster import start_cluster
from tests.support.emulated import EmulatedKernels, build_for_arm
from tests.support.web import http_client, serving_http

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate-arm", action="store_true", help="test the NEON kernels, under qemu-user")
    parser.addoption("--stand-in", action="store_true", help="run the `gpu` and `stand_in` tests on a stand-in device")
    parser.addoption("--require-gpu", action="store_true", help="fail without a CUDA device, rather than skip")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} finds no CUDA device; `msa doctor` says why")
    if config.getoption("--stand-in"):
        stand_in.install()
        stand_in.install_in_children()
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        _keep_to_one_core(int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))


def _keep_to_one_core(worker, workers):
    """A cluster's threads pass the interpreter's lock around all the time, which costs a fifth more across cores."""
    if hasattr(os, "sched_setaffinity") and len(cores := sorted(os.sched_getaffinity(0))) <= workers:
        os.sched_setaffinity(0, [cores[worker % len(cores)]])


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A GPU machine needn't have the packages that only other tests import, such as Playwright."""
    report = yield
    lacks_package = report.failed and "ModuleNotFoundError" in report.longreprtext
    if lacks_package and collector.config.getoption("--require-gpu") and collector.path.is_file():
        source = collector.path.read_text()
        if "mark.gpu" not in source and "mark.real_gpu" not in source:
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 0, report.longreprtext.splitlines()[-1])
    return report


def pytest_runtest_setup(item):
    """Nodes size their pools by a device's free memory, so what earlier tests left there must go first."""
    if item.get_closest_marker("gpu") and torch.cuda.is_available() and torch.cuda.memory_reserved() > 1 << 20:
        gc.collect()
        torch.cuda.empty_cache()


def pytest_runtest_teardown():
    if stand_in.is_installed():
        stand_in.reset()


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("stand_in") or item.get_closest_marker("real_gpu"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("stand_in"):
            item.add_marker(pytest.mark.skipif(not stand_in.is_installed(), reason="needs --stand-in"))
        elif item.get_closest_marker("real_gpu") and stand_in.is_installed():
            item.add_marker(pytest.mark.skip(reason="needs more of a GPU than the stand-in has"))
        elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.
    gc.freeze()  # So that collections needn't walk the modules.
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MSA_")]:
            patch.delenv(name)
        patch.setenv("MSA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("MSA_DEVICE", "cpu")
        # Both only so that processes start sooner.
        patch.setenv("MSA_HTTP", "false")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        if "PYTEST_XDIST_WORKER" in os.environ:  # Workers share the cores.
            patch.setenv("OMP_NUM_THREADS", "1")
            torch.set_num_threads(1)
        patch.setattr(keeper, "HURRIED_GRACE_SECONDS", 0.0)
        yield


@pytest.fixture(scope="session")
def arm_build(tmp_path_factory):
    build_for_arm(folder := tmp_path_factory.mktemp("arm"))
    return folder


def pytest_generate_tests(metafunc):
    if "build" in metafunc.fixturenames:
        builds = ["emulated"] if metafunc.config.getoption("--emulate-arm") else [*usable_builds(), "none"]
        metafunc.parametrize("build", builds, indirect=True)


@pytest.fixture
def build(request, monkeypatch):
    """Each build of the kernels that runs here, and then none. With --emulate-arm, only Arm's."""
    if request.param == "emulated":
        emulated = EmulatedKernels(request.getfixturevalue("arm_build"), monkeypatch)
        monkeypatch.setattr(library, "usable_builds", lambda: {"neon": ""})
        monkeypatch.setattr(library, "Kernels", lambda *_: emulated)
    monkeypatch.setenv("MSA_KERNELS", "neon" if request.param == "emulated" else request.param)
    kernels.cache_clear()
    yield kernels()
    kernels.cache_clear()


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


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import find_programs, running_postgres  # A GPU machine needn't have psycopg.

    if not (programs := find_programs()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL's server isn't installed")
    with running_postgres(programs) as server:
        yield server


def _new_catalog(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


@pytest.fixture(params=["sqlite", "postgresql"])
def catalog(request):
    """For `start_cluster`: a new PostgreSQL database, or None for SQLite in the data folder."""
    return _new_catalog(request)


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
async def stocked(request, tmp_path_factory):
    """As `loaded`, on each kind of catalog."""
    data, catalog = tmp_path_factory.mktemp("stocked"), _new_catalog(request)
    async with start_cluster(data, shards=2, corpus=tiny.CORPUS, catalog=catalog) as cluster:
        yield cluster


@pytest.fixture
def encoded(monkeypatch):
    """The length of every passage that is encoded from now on."""
    lengths, encode, encode_adapted = [], ingest.encode, Encoders.encode
    monkeypatch.setattr(ingest, "encode", lambda *a: lengths.extend(map(len, a[2])) or encode(*a))
    monkeypatch.setattr(
        Encoders, "encode", lambda *a: lengths.extend(len(each.text) for each in a[2].values()) or encode_adapted(*a)
    )
    return lengths


@pytest.fixture(scope="session")
async def web(loaded):
    """The HTTP port of `loaded`."""
    async with serving_http(loaded.gateway) as server:
        yield server


@pytest.fixture
async def http(web):
    async with http_client(web) as client:
        yield client
