"""How a model of SmolVLM's family reads an image: as square tiles, and then whole, each as a run of tokens."""

import math
from dataclasses import dataclass
from typing import Self

from msa_core.checkpoint.families import VISION_TYPES
from msa_core.checkpoint.folder import Checkpoint, read_json

IMAGE_TOKEN = "<image>"
_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True)
class Vision:
    # Where the prompt has this token, the model is given a part of an image.
    token_id: int
    tile_tokens: int
    # In pixels: a tile's side, and what an image's longer side is scaled to. That is 0 if images aren't cut up.
    tile_side: int
    long_side: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        if checkpoint.config["model_type"] not in VISION_TYPES:
            return None
        from transformers import AutoConfig  # Slow to import.

        config = AutoConfig.from_pretrained(checkpoint.folder)
        older = checkpoint.folder / "preprocessor_config.json"
        sizes = read_json(older) if older.is_file() else read_json(older.with_name("processor_config.json"))
        sizes = sizes.get("image_processor", sizes)
        patches = config.vision_config.image_size // config.vision_config.patch_size
        return cls(
            token_id=config.image_token_id,
            tile_tokens=(patches // config.scale_factor) ** 2,
            tile_side=sizes["max_image_size"]["longest_edge"],
            long_side=sizes["size"]["longest_edge"] * sizes.get("do_image_splitting", True),
        )

    def spelling(self, width: int, height: int) -> str:
        """What stands for such an image in a prompt."""
        rows, columns = self._grid(width, height)
        tile = IMAGE_TOKEN * self.tile_tokens
        whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
        if rows * columns <= 1:
            return whole
        lines = (
            "".join(f"{_BORDER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        )
        return "\n".join([*lines, "", whole])

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns. It rounds, step by step, as the family's image processor does."""
        if not self.long_side:
            return 1, 1

        def short_side(long_side: int, width: int, height: int) -> int:
            return int(long_side / (width / height) if width >= height else long_side * (width / height))

        short = short_side(self.long_side, width, height)
        short = max(1, short + short % 2)
        is_wide = width >= height or short >= self.long_side
        along = math.ceil(self.long_side / self.tile_side)
        scaled = (self.long_side, short) if is_wide else (short, self.long_side)
        across = max(1, math.ceil(short_side(along * self.tile_side, *scaled) / self.tile_side))
        return (across, along) if is_wide else (along, across)
