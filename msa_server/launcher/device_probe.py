"""A program that prints, as JSON, what `--device auto` comes to. Asking it keeps torch out of the gateway's process."""

import json

from msa_core.errors import Unsupported
from msa_core.runtime.device import pick_device
from msa_core.telemetry import logs


def main() -> None:
    logs.configure()
    try:
        print(json.dumps({"device": pick_device("auto").type}))
    except Unsupported as error:
        print(json.dumps({"refusal": str(error)}))


if __name__ == "__main__":
    main()
