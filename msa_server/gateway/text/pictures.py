"""Where a conversation's pictures stand in its prompt."""

from collections.abc import Sequence
from itertools import pairwise

from msa_core.checkpoint.vision import IMAGE_TOKEN, Vision
from msa_core.errors import InvalidArgument
from msa_server.gateway.text.conversation import Picture
from msa_server.gateway.text.tokenizer import Piece, Tokenizer


def split_at(text: str, pictures: Sequence[Picture]) -> list[str]:
    """The text before, between and after them."""
    return [text[start:stop] for start, stop in pairwise([0, *(picture.after for picture in pictures), len(text)])]


class PictureTokens:
    def __init__(self, tokenizer: Tokenizer, vision: Vision) -> None:
        self._tokenizer = tokenizer
        self._vision = vision
        self._token = tokenizer.controls[IMAGE_TOKEN]

    def pieces(self, picture: Picture) -> list[Piece]:
        return self._tokenizer.parse(self._vision.spelling(picture.width, picture.height))

    def expanded(self, pieces: Sequence[Piece], pictures: Sequence[Picture]) -> list[Piece]:
        """A template writes one image token for each picture. This puts all of its tokens there."""
        if pieces.count(self._token) != len(pictures):
            raise InvalidArgument("the checkpoint's chat template drops or repeats an image of this conversation")
        remaining = iter(pictures)
        runs = (self.pieces(next(remaining)) if piece == self._token else [piece] for piece in pieces)
        return [piece for run in runs for piece in run]

    def located(self, token_ids: Sequence[int], pictures: Sequence[Picture]) -> dict[int, bytes]:
        """Each picture's file, by its first image token."""
        indices = [index for index, token in enumerate(token_ids) if token == self._token.id]
        counts = [self.pieces(picture).count(self._token) for picture in pictures]
        if len(indices) != sum(counts):
            raise InvalidArgument("truncating the prompt would cut an image")
        return {indices[sum(counts[:index])]: picture.data for index, picture in enumerate(pictures)}
