import signal
import threading

import huggingface_hub
import pytest

from msa_core.checkpoint import hub
from msa_core.errors import Unavailable


def test_a_real_download_reports_its_bytes_and_prints_nothing(smol, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    reports = []
    folder = hub.download(smol.name, None, ["tokenizer.json"], lambda *progress: reports.append(progress))
    size = (folder / "tokenizer.json").stat().st_size
    assert reports[-1] == (size, size) and "%" not in capfd.readouterr().err


def test_an_interrupt_does_not_wait_for_the_download(monkeypatch):
    release = threading.Event()

    def slow(model, tqdm_class, **options):
        tqdm_class(unit="B", total=10).update(1)
        release.wait(30)
        raise OSError("gave up")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", slow)
    with pytest.raises(KeyboardInterrupt):
        hub.download("a/b", None, [], lambda *_: signal.default_int_handler(signal.SIGINT, None))
    release.set()
    with pytest.raises(Unavailable, match=r"'a/b' .*gave up"):
        hub.download("a/b", None, [])
