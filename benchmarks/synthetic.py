"""Documents of shuffled English words."""

import random
from collections.abc import Iterator

from msa_core.proto import api
from msa_server.prose import prose


def documents(count: int, words: int, first: int = 0) -> Iterator[api.Document]:
    vocabulary = prose().split()
    for index in range(first, first + count):
        text = " ".join(random.Random(index).choices(vocabulary, k=words))
        yield api.Document(id=f"document-{index}", text=text, metadata={"group": index % 100})
