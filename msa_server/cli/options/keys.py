"""What an operator chooses of a key: as flags, or as an entry of --keys."""

import json
import os
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Annotated, Any

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.cli.options.amounts import bytes_in, count_in, moment_in
from msa_server.cli.options.conditions import parse_conditions
from msa_server.cli.options.flags import flag


class Period(StrEnum):
    day = "day"
    month = "month"


@dataclass(frozen=True)
class KeyOptions:
    """None leaves a thing as it is."""

    grant: Annotated[
        list[str] | None,
        flag("read, write or admin on every bank, or on one as in read:notes. May be repeated.", metavar="SCOPE"),
    ] = None
    rate: Annotated[float | None, flag("Requests a second, over all gateways; 0 is no limit.", min=0)] = None
    token_quota: Annotated[
        str | None, flag("Prompt and answer tokens in each --quota-period, such as 5M; 0 is no limit.", metavar="N")
    ] = None
    quota_period: Annotated[Period | None, flag("In UTC. Default: day.")] = None
    storage_quota: Annotated[
        str | None, flag("The text that it may have stored, such as 10GB; 0 is no limit.", metavar="SIZE")
    ] = None
    expires: Annotated[str | None, flag("Such as 2027-01-31, 90d or never.", metavar="WHEN")] = None
    filter: Annotated[
        list[str] | None,
        flag(
            "Confine it to the documents that match, as in `msa ask`; {} lifts that. May be repeated.", metavar="TEST"
        ),
    ] = None

    def apply_to(self, key: api.Key) -> api.Key:
        if self.grant:
            del key.grants[:]
            key.grants.extend(map(_grant, self.grant))
        if self.rate is not None:
            key.rate = self.rate
        if self.token_quota is not None:
            key.token_quota = count_in(self.token_quota, "--token-quota")
        if self.quota_period:
            key.quota_period = api.PERIOD_MONTH if self.quota_period == Period.month else api.PERIOD_DAY
        if self.storage_quota is not None:
            key.storage_quota = bytes_in(self.storage_quota, "--storage-quota")
        if self.expires == "never":
            key.ClearField("expires")
        elif self.expires is not None:
            key.expires.seconds = round(moment_in(self.expires, "--expires").timestamp())
        if self.filter:
            key.filter.CopyFrom(parse_conditions(self.filter))
        return key


def declared_keys(text: str) -> list[tuple[api.Key, str]]:
    """From --keys: each with its secret."""
    try:
        return list(map(_declared_key, json.loads(text)))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        names = ", ".join(field.name for field in fields(KeyOptions))
        raise InvalidArgument(
            f"--keys takes a JSON list of objects with name, secret_variable and any of {names} ({quoted(str(error))})"
        ) from None


def _declared_key(entry: dict[str, Any]) -> tuple[api.Key, str]:
    given = dict(entry)
    name, variable, grant = given.pop("name"), given.pop("secret_variable"), given.pop("grant")
    texts: Any = {setting: str(value) for setting, value in given.items()}
    typed = {
        setting: kind(given[setting])
        for setting, kind in (("rate", float), ("quota_period", Period))
        if setting in given
    }
    if "filter" in given:
        texts["filter"] = [given["filter"] if isinstance(given["filter"], str) else json.dumps(given["filter"])]
    options = KeyOptions([grant] if isinstance(grant, str) else grant, **texts | typed)
    if options.expires not in (None, "never") and "-" not in str(options.expires):
        raise InvalidArgument(
            f"the key {quoted(name)} must expire at a date, since a span would begin anew at each start"
        )
    if not (secret := os.environ.get(variable, "").strip()):
        raise InvalidArgument(f"the variable {quoted(variable)}, with the secret of the key {quoted(name)}, isn't set")
    return options.apply_to(api.Key(name=name)), secret


def _grant(text: str) -> api.Grant:
    scope, named, bank = text.partition(":")
    if scope not in ("read", "write", "admin"):
        raise InvalidArgument(f"--grant takes read, write or admin, or one of them and :BANK, not {quoted(text)}")
    return api.Grant(scope=f"SCOPE_{scope.upper()}", bank=bank if named else "*")
