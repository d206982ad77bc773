"""Short names for JSON data. Files that users keep hold them, so the recipe cannot change."""

import hashlib
import json


def digest(value: object, digits: int = 32) -> str:
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:digits]
