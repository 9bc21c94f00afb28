"""What names a shared account. Ids are hashes, so that no writer has to look one up."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from json.encoder import encode_basestring
from typing import NamedTuple

from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, Rule
from spendfuse.wire.leases import Bounds, account_tag

json_text = encode_basestring


@dataclass(frozen=True, eq=False)
class Series:
    """The accounts of one rule and measure."""

    rule: Rule
    measure: Measure
    tag: str
    prefix: str  # without the window, so that a limit set through the API outlasts an edit of it

    @classmethod
    def of(cls, rule: Rule, measure: Measure) -> Series:
        prefix = "\0".join((rule.name, measure, *rule.key_labels, ""))
        return cls(rule, measure, account_tag(rule, measure), prefix)


class AccountName(NamedTuple):
    series: Series
    key: Key
    window: Bounds
    id: int
    limit_id: int  # the same in every window
    key_json: str


def name_account(series: Series, key: Key, window: Bounds) -> AccountName:
    key_json = f"[{','.join([json_text(value) for _, value in key])}]"
    limit_id = _hash(series.prefix + key_json)
    account_id = limit_id ^ _window_hash(series.tag, window)
    return AccountName(series, key, window, account_id, limit_id, key_json)


@lru_cache(1024)
def _window_hash(tag: str, window: Bounds) -> int:
    return _hash(f"{tag} {window}")


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)
