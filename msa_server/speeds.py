"""How fast one node of this machine runs a model: what `msa doctor` measures, and `msa plan` estimates from."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, ValidationError

from msa_core.checkpoint import Architecture
from msa_core.checkpoint.config import DecoderConfig
from msa_core.errors import InvalidArgument, Mismatch, NotFound
from msa_core.runtime.folders import cache_folder, make_private_folder


class Speeds(BaseModel, frozen=True):
    format: Literal[2] = 2
    model: str
    # Models of one shape are equally fast.
    shape: str
    device: str
    # Tokens a second.
    encode: PositiveFloat
    prefill: PositiveFloat
    # Of all the answers in a full batch together.
    decode: PositiveFloat
    # The answers in that batch, and the speed of one alone.
    decode_batch: Annotated[int, Field(gt=1)]
    decode_alone: PositiveFloat
    # What an adapted bank's search and reranking take of a prefill node, for each question.
    search_seconds: NonNegativeFloat
    # The routing keys that a memory node scores for one question, in a second. A key is a chunk's, at one layer.
    scan: PositiveFloat

    def save(self) -> Path:
        path = _place(self.shape, self.device != "cpu")
        make_private_folder(path.parent)
        path.write_text(self.model_dump_json())
        return path


def shape_of(model: Architecture) -> str:
    config = DecoderConfig.of(model)
    facts = [config.parameters, config.depth, config.slot_shape, model.native and model.native.layers]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def find_speeds(model: Architecture, on_gpu: bool, given: Path | None) -> Speeds | None:
    """Those in the `given` file, or else any that were measured here on that kind of device."""
    path = given or _place(shape_of(model), on_gpu)
    if not given and not path.exists():
        return None
    try:
        speeds = Speeds.model_validate_json(path.expanduser().read_text("utf-8-sig", "replace"))
    except OSError as error:
        raise NotFound(f"can't read {path}: {error.strerror}") from None
    except ValidationError:
        raise InvalidArgument(
            f"{path} doesn't hold speeds; the `speed` check of `msa doctor` names a file that does"
        ) from None
    if speeds.shape != shape_of(model):
        raise Mismatch(f"{path} has the speeds of {speeds.model}; run `msa doctor --model {model.name}`")
    if (speeds.device != "cpu") != on_gpu:
        raise Mismatch(f"{path} was measured on {speeds.device}; --device-memory must be 0 for CPUs, and only for them")
    return speeds


def _place(shape: str, on_gpu: bool) -> Path:
    return cache_folder() / "speeds" / f"{shape}-{'gpu' if on_gpu else 'cpu'}-2.json"
