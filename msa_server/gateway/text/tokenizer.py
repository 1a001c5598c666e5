"""Tokenising in which users' text stays text."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, TypeAlias

import tokenizers

from msa_core.checkpoint import Checkpoint, read_json
from msa_core.checkpoint.vision import Vision
from msa_core.errors import InvalidArgument, describe

# An added token that is written as a tag, such as <think> or [TOOL_CALLS]. Others, such as runs of spaces, are text.
_TAG = re.compile(r"<[^\s<>]+>|\[/?[A-Z][A-Z_]+\]")
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# A byte-level vocabulary writes each printable byte as that character, and the others as those from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
# Tokenising takes some 300 bytes for each character, so a longer text is read a window at a time.
WINDOW_CHARACTERS = 1 << 15
# The most that a cut between two windows adds.
_TOKENS_PER_CUT = 16
_MOST_TOKENS_PER_CHARACTER = 4


class Control(NamedTuple):
    """A control token. The only way to get one into a prompt: its spelling in a string is plain text."""

    id: int
    text: str


Piece: TypeAlias = Control | str


def spelled(pieces: Iterable[Piece]) -> str:
    return "".join(piece if isinstance(piece, str) else piece.text for piece in pieces)


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    # Each token's (start, end) in the pieces' spelled-out text.
    offsets: list[tuple[int, int]]

    def within(self, spans: Sequence[tuple[int, int]]) -> list[int]:
        """The indices of the tokens that overlap any of the spans."""
        return [
            index
            for index, (start, end) in enumerate(self.offsets)
            if any(start < high and max(end, start + 1) > low for low, high in spans)
        ]


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        # AutoTokenizer would import torch.
        from transformers import PreTrainedTokenizerFast

        try:
            self._wrapper = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise InvalidArgument(f"can't load the tokenizer of {checkpoint.name}: {describe(error)}") from None
        self._plain = _with_special_tags(self._wrapper.backend_tokenizer)
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        self._added = added = self._plain.get_added_tokens_decoder()
        self._is_byte_level = "ByteLevel" in str(self._plain.decoder)
        self._by_id = {id: Control(id, token.content) for id, token in added.items() if token.special}
        self.controls = {control.text: control for control in self._by_id.values()}
        spellings = sorted(self.controls, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self.bos = self.controls.get(str(self._wrapper.bos_token))
        self.eos = self.controls.get(str(self._wrapper.eos_token))
        self.vision = Vision.of(checkpoint)
        # Older checkpoints that see keep their template in the processor's file.
        if not self._wrapper.chat_template and (path := checkpoint.folder / "chat_template.json").is_file():
            self._wrapper.chat_template = read_json(path).get("chat_template")
        self.has_template = bool(self._wrapper.chat_template)
        # The spellings of the tokens that end a turn.
        self.endings = [self.decode([id]) for id in checkpoint.eos_token_ids.union([self.eos.id] if self.eos else [])]
        # What the tokenizer itself puts before any text, such as Llama's BOS.
        adds_bos = self.bos and self._plain.encode("a").ids[:1] == [self.bos.id]
        self.opening: list[Piece] = [self.bos] if self.bos and adds_bos else []

    def encode(self, pieces: Iterable[Piece]) -> Tokens:
        """Each run of text between control tokens is tokenised as one string."""
        tokens, at = Tokens([], []), 0
        for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
            run = list(group)
            if is_text:
                # Only the batch call releases the GIL.
                [encoding] = self._plain.encode_batch([spelled(run)], add_special_tokens=False)
                ids, offsets = encoding.ids, encoding.offsets
            else:
                ids = [piece.id for piece in run if isinstance(piece, Control)]
                offsets = list(pairwise(accumulate((len(spelled([piece])) for piece in run), initial=0)))
            tokens.ids.extend(ids)
            tokens.offsets.extend((at + start, at + end) for start, end in offsets)
            at += len(spelled(run))
        return tokens

    def ids(self, text: str) -> list[int]:
        """Of plain text. Quicker than `encode`, which also finds offsets."""
        return list(self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def clearly_exceeds(self, text: str, limit: int) -> bool:
        """True if it has more than `limit` tokens; a few more may go unnoticed. It reads no more than it must."""
        if len(text) * _MOST_TOKENS_PER_CHARACTER <= limit:
            return False
        windows = (text[start : start + WINDOW_CHARACTERS] for start in range(0, len(text), WINDOW_CHARACTERS))
        return any(count > limit for count in accumulate(len(self.ids(each)) - _TOKENS_PER_CUT for each in windows))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._plain.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def vocabulary_entries(self, token_ids: Sequence[int]) -> list[str]:
        return [self._plain.id_to_token(id) or "" for id in token_ids]

    def utf8(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        entry = self._plain.id_to_token(token_id) or ""
        if self._is_byte_level and token_id not in self._added:
            return bytes(_BYTES[character] for character in entry)
        return bytes.fromhex(entry[3:5]) if _BYTE_TOKEN.fullmatch(entry) else entry.replace("\u2581", " ").encode()

    def pieces_of(self, token_ids: Sequence[int]) -> list[Piece]:
        """Generated tokens as pieces, to be tokenised afresh."""
        pieces: list[Piece] = []
        for is_control, group in groupby(token_ids, self._by_id.__contains__):
            run = list(group)
            pieces += [self._by_id[id] for id in run] if is_control else [self.decode(run)]
        return pieces

    def parse(self, trusted: str) -> list[Piece]:
        """Reads control tokens out of a string. For templates, never for users' text."""
        return [self.controls.get(part, part) for part in self._control_pattern.split(trusted) if part]

    def ends_with(self, token_ids: Sequence[int], marker: str) -> bool:
        """True if only white space follows the marker. The spelling of a control token doesn't count as the token."""
        tail = token_ids[-2 * len(marker) :]
        if marker not in self.controls:
            return self.decode(tail).rstrip().endswith(marker)
        written = [piece for piece in self.pieces_of(tail) if spelled([piece]).strip()]
        return written[-1:] == [self.controls[marker]]

    def through(self, token_ids: list[int], marker: str) -> list[int]:
        """Tokens whose last one has just completed the marker, without what it has beyond that."""
        beyond = self.decode(token_ids[-len(marker) :]).partition(marker)[2]
        return token_ids[:-1] + self.ids(self.decode(token_ids[-1:]).removesuffix(beyond)) if beyond else token_ids

    def render(self, messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], thinking: bool) -> str:
        """By the chat template, up to where the assistant begins."""
        options: dict[str, Any] = {"tools": tools or None, "enable_thinking": thinking}
        rendered = self._wrapper.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True, **options
        )
        return str(rendered)


def _with_special_tags(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """One in which every added tag is special. Qwen3 leaves <think> and others plain."""
    added = tokenizer.get_added_tokens_decoder().values()
    if all(token.special for token in added if _TAG.fullmatch(token.content)):
        return tokenizer
    description = json.loads(tokenizer.to_str())
    for token in description["added_tokens"]:
        if _TAG.fullmatch(token["content"]):
            token["special"] = True
    return tokenizers.Tokenizer.from_str(json.dumps(description))
