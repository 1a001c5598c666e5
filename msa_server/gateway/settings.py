"""What an operator can set on a gateway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msa_core.proto import api
from msa_server.gateway.text.answer_prompt import USUAL_PROMPT, AnswerPrompt


@dataclass(frozen=True)
class GatewaySettings:
    # A SQLite file, or a URL.
    catalog: Path | str
    # None: those that the catalog knows, or one.
    shards: int | None = None
    # Starts though another model encoded some banks, so that they can be reindexed.
    other_models: bool = False
    # Kept cached on every prefill node.
    system_prompts: tuple[str, ...] = ()
    # What wraps a question and its passages, for an adapted checkpoint.
    answer_prompt: AnswerPrompt = USUAL_PROMPT
    # Questions, searches and generations under way at once.
    max_requests: int = 256
    # Nodes, or pairs of them, that one round is tried on.
    attempts: int = 3
    # For routing, for the first token, and for each one after.
    stage_seconds: float = 600.0
    # The fewest tokens in a streamed message, the first and the last aside.
    stream_tokens: int = 1
    # A shorter prompt runs on the node that answers it, if any has both roles.
    split_tokens: int = 256
    # The secret of a key with admin on every bank, which is put into the catalog.
    admin_key: str = field(default="", repr=False)
    # By setting, the models that new adapted banks get in place of the built-in defaults.
    encoders: Mapping[str, str] = field(default_factory=dict)
    # The longest wait for an upload's next message.
    upload_seconds: float = 60.0
    # Keys that the operator has declared, each with its secret. None leaves the catalog's declared keys as they are.
    keys: Sequence[tuple[api.Key, str]] | None = field(default=None, repr=False)
    # What the OpenAI API calls the model, in place of the checkpoint's name.
    served_names: tuple[str, ...] = ()
