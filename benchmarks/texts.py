"""Token ids for the index's benchmark: a bank's passages, and questions that aren't in it."""

import random
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
from torch import Tensor

from benchmarks.timing import SMOL
from msa_core.checkpoint import Checkpoint

VOCABULARY, PASSAGE_TOKENS, QUESTIONS, QUESTION_TOKENS = 49152, 384, 64, 32
# A passage takes this share of its tokens from its topic's words, and a topic has about so many passages.
_TOPICAL_SHARE, _TOPIC_WORDS, _TOPIC_PASSAGES = 0.25, 256, 64
_KINDS = (".py", ".pyi", ".h", ".md", ".rst", ".txt")


class Texts(NamedTuple):
    passages: Tensor
    questions: Tensor


def synthetic(passages: int) -> Texts:
    """The same on every machine. Words follow Zipf's law, in the language and within each topic."""
    chance = torch.Generator().manual_seed(0)
    topics = torch.randint(VOCABULARY, (-(-passages // _TOPIC_PASSAGES), _TOPIC_WORDS), generator=chance).int()

    def draw(*shape: int) -> Tensor:
        def zipf(words: int) -> Tensor:
            return ((words + 1) ** torch.rand(shape, generator=chance) - 1).int().clamp_(max=words - 1)

        topic = torch.randint(len(topics), (shape[0], 1), generator=chance)
        is_topical = torch.rand(shape, generator=chance) < _TOPICAL_SHARE
        return torch.where(is_topical, topics[topic, zipf(_TOPIC_WORDS)], zipf(VOCABULARY))

    return Texts(draw(passages, PASSAGE_TOKENS), draw(QUESTIONS, QUESTION_TOKENS))


def from_files(folders: list[Path], passages: int) -> Texts:
    """It exits if they hold fewer passages."""
    files = _distinct_lines(folders)
    held_out = _tokenised(files, QUESTIONS * 8192).view(QUESTIONS, -1)
    return Texts(_tokenised(files, passages * PASSAGE_TOKENS).view(passages, -1), held_out[:, :QUESTION_TOKENS])


def _distinct_lines(folders: list[Path]) -> Iterator[str]:
    """Files in a random order, without the lines that an earlier one had: copies would be easy to find."""
    paths = sorted({path for top in folders for path in top.rglob("*") if path.suffix in _KINDS and path.is_file()})
    random.Random(0).shuffle(paths)
    seen = set()
    for path in paths:
        lines = (line.strip() for line in path.read_text(encoding="utf-8", errors="replace").splitlines())
        yield "\n".join(line for line in lines if hash(line) not in seen and not seen.add(hash(line)))


def _tokenised(files: Iterator[str], count: int) -> Tensor:
    tokenizer = tokenizers.Tokenizer.from_file(str(Checkpoint.open(SMOL).folder / "tokenizer.json"))
    parts: list[Tensor] = []
    while (lacking := count - sum(map(len, parts))) > 0:
        if not (batch := list(islice(files, 64))):
            sys.exit(f"the text falls short by {lacking} tokens; give more of it, or fewer --chunks")
        pieces = [text[start : start + 20_000] for text in batch for start in range(0, len(text), 20_000)]
        encodings = tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
        parts.append(torch.tensor([*chain.from_iterable(encoding.ids for encoding in encodings)], dtype=torch.int32))
    return torch.cat(parts)[:count]
