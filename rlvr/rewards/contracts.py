"""A reward's identity."""

import hashlib
import json


def contract(name: str, version: int, rules: object, **shown: object) -> dict[str, object]:
    """`rules` is plain data, such as limits or verdicts on fixed cases, so the code's form plays no part.

    What is `shown` counts too, and a refused resume can name it.
    """
    return {"name": name, "version": str(version), "fingerprint": digest([name, version, rules, shown]), **shown}


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
