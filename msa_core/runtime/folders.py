"""Where state lives on disk."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("MSA_CACHE_DIR") or user_cache_path("msa-server"))
