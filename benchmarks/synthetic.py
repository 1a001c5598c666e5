"""Documents of shuffled English words."""

import random
from collections.abc import Iterator
from importlib.resources import files

from msa_core.proto import api


def documents(count: int, words: int, first: int = 0) -> Iterator[api.Document]:
    vocabulary = files("msa_server.gateway.upkeep").joinpath("calibration.txt").read_text(encoding="utf-8").split()
    for index in range(first, first + count):
        text = " ".join(random.Random(index).choices(vocabulary, k=words))
        yield api.Document(id=f"document-{index}", text=text, metadata={"group": index % 100})
