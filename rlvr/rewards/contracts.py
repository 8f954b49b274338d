"""A reward's identity."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

CORRECTION = (
    "The run began under an earlier version of the code rewards, which missed some right programs. "
    "This rlvr has only version 3"
)
_CODE_REWARDS = frozenset({"code_hidden", "code_public", "code_hidden_share", "code_public_share"})


def contract(name: str, version: int, rules: object, **shown: object) -> dict[str, object]:
    """`rules` is plain data, such as limits or verdicts on fixed cases, so the code's form plays no part.

    What is `shown` counts too, and a refused resume can name it.
    """
    return {"name": name, "version": str(version), "fingerprint": digest([name, version, rules, shown]), **shown}


def corrected(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's contract, with each rule that a correction has since replaced brought up to `current`.

    If that changes it, a resume says `CORRECTION` and goes on, and an audit cannot repeat the earlier scores.
    """
    if recorded.get("name") in _CODE_REWARDS and recorded.get("version") in ("1", "2") and "components" not in recorded:
        return {**recorded, "version": current.get("version"), "fingerprint": current.get("fingerprint")}
    inner = {
        key: corrected(part, current[key])
        for key, part in recorded.items()
        if isinstance(part, Mapping) and isinstance(current.get(key), Mapping)
    }
    updated = {**recorded, **inner}
    if updated != recorded and "fingerprint" in recorded:  # it only sums up the parts, which are compared too
        updated["fingerprint"] = current.get("fingerprint")
    return updated


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
