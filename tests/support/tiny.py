"""The tiny checkpoint and the reference implementation's outputs for it."""

import json
import shutil
from functools import cache
from pathlib import Path

from safetensors.torch import load_file

from msa_core.checkpoint import Checkpoint

ROOT = Path(__file__).parent.parent / "data" / "tiny-msa"
MODEL = ROOT / "model"
# A sentence encoder with random weights, and what gives it to new banks.
ENCODER = ROOT.parent / "tiny-encoder"
ENCODERS = {"encoder": str(ENCODER), "reranker": "none"}
WITH_RERANKER = ENCODERS | {"reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}
NO_ENCODERS = {"encoder": "none", "reranker": "none"}
CORPUS_FILE = ROOT / "corpus.json"
CORPUS = json.loads(CORPUS_FILE.read_bytes())
TOLERANCE = {"atol": 1e-3, "rtol": 0}


@cache
def golden(name):
    return json.loads((ROOT / "goldens" / f"{name}.json").read_bytes())


@cache
def tensors(name):
    return load_file(ROOT / "goldens" / f"{name}.safetensors")


CASES = golden("interleave")["cases"]


def checkpoint():
    return Checkpoint.open(str(MODEL))


def variant(folder, msa_config=None, **config):
    """A copy of the checkpoint with other settings. None removes a key of `msa_config`."""
    shutil.copytree(MODEL, folder)
    merged = json.loads((MODEL / "config.json").read_text()) | config
    settings = merged["msa_config"] | (msa_config or {})
    merged["msa_config"] = {key: value for key, value in settings.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(merged))
    return Checkpoint.open(str(folder))


def ordinary(folder):
    """The same weights as a plain Qwen3, which has to be adapted."""
    config = variant(folder, model_type="qwen3").config
    del config["msa_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint.open(str(folder))
