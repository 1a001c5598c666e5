"""`msa doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Json, ModelOptions
from msa_server.cli.output.formats import plural, print_json
from msa_server.terminal import safe, say


def doctor(
    *,
    model: ModelOptions,
    device: Annotated[str, flag("auto, cpu, cuda, cuda:N, or several with commas between.")] = "auto",
    as_json: Json = False,
) -> None:
    """Check that this machine will serve: its driver, memory and kernels, a question, and its speed."""
    from msa_server.doctor.checkup import examine  # It imports torch.

    checks = []
    for check in examine(model.model, model.revision, device):
        checks.append(check)
        if not as_json:
            print(f"{'ok' if check.ok else 'FAILED':6}  {check.name:34}  {safe(check.detail)}", flush=True)
    failures = [check.name for check in checks if not check.ok]
    if as_json:
        print_json({"ok": not failures, "checks": [asdict(check) for check in checks]})
    if failures:
        say(f"error: {plural(len(failures), 'check')} failed: {'; '.join(failures)}")
        raise typer.Exit(1)
