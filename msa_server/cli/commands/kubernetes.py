"""`msa make-secrets`, which the Helm chart runs, so that rendering the chart involves nothing random."""

from pathlib import Path
from typing import Annotated

from msa_server.cli.options.flags import flag
from msa_server.terminal import say

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def make_secrets(
    *,
    auth_secret: Annotated[str, flag("The Secret to hold a new admin key.", metavar="NAME")] = "",
    node_tls_secret: Annotated[str, flag("The Secret to hold new certificates for the nodes.", metavar="NAME")] = "",
    account: Annotated[Path, flag("Where the pod's service account is mounted.", metavar="FOLDER")] = _ACCOUNT,
) -> None:
    """In a Kubernetes pod: make these Secrets in its namespace, unless they exist."""
    from msa_server.launcher import kubernetes  # Slow to import.

    for name, make in ((auth_secret, kubernetes.admin_key), (node_tls_secret, kubernetes.node_certificates)):
        if name:
            is_new = kubernetes.create_secret(account, name, make())
            say(f"The Secret {name} is {'made' if is_new else 'kept as it is'}")
