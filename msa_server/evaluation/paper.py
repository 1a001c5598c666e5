"""The MSA authors' benchmarks: where their files are, how they were run, and what the paper reports."""

from pathlib import Path

from msa_core.errors import InvalidArgument, NotFound, describe, quoted
from msa_server import limits

DATA_SET = "EverMind-AI/MSA-RAG-BENCHMARKS"
# MSA-4B's mean mark from 0 to 5, in the paper's table 2.
TABLE = {
    "msmarco_v1": 4.141,
    "nature_questions": 3.545,
    "dureader": 4.155,
    "triviaqa_10M": 4.621,
    "hipporag_narrative": 3.395,
    "hipporag_popqa": 3.433,
    "2wikimultihopqa": 4.280,
    "hotpotqa": 4.061,
    "musique": 2.211,
}
# The paper keeps documents whole, and bounds only what one round may write. The other caps are the API's highest.
BANK_SETTINGS = {"passage_tokens": 0}
ROUTING_SETTINGS = {"max_rounds": limits.ROUNDS}
ASK_SETTINGS = {"max_round_tokens": 2048, "max_tokens": limits.TOKENS, "max_injected_tokens": limits.TOKENS}
# The names in each one's file of questions, and of documents.
_STEMS = {name: (name, name) for name in (*TABLE, "triviaqa_06M")} | {"ms_100M": ("msmarco_16K", "msmarco_100M")}


def files_of(name: str, folder: Path) -> tuple[Path, Path]:
    """Its questions and its documents. Those that the folder lacks are downloaded into it."""
    if name not in _STEMS:
        raise InvalidArgument(f"there is no benchmark {quoted(name)}; there are {', '.join(_STEMS)}")
    questions, documents = _STEMS[name]
    return _fetch(folder, f"{name}/qdata_{questions}.pkl"), _fetch(folder, f"{name}/mdata_{documents}.pkl")


def _fetch(folder: Path, name: str) -> Path:
    if not (folder / name).exists():
        try:
            from huggingface_hub import hf_hub_download

            hf_hub_download(DATA_SET, name, repo_type="dataset", local_dir=folder)
        except Exception as error:  # The hub client's errors share no base class.
            cause = describe(error)[:200]
            raise NotFound(f"there is no {folder / name}, and downloading it from {DATA_SET} failed: {cause}") from None
    return folder / name
