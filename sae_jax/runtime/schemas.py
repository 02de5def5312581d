"""Maps the keys of a stored JSON object to attributes, so that renaming an attribute changes no file."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from sae_jax.errors import UserError


class StoredKey(NamedTuple):
    attribute: str
    since_version: int = 1
    """The format version that added the key. A later key may be absent, and then takes its default."""


@dataclasses.dataclass(frozen=True)
class Schema:
    name: str
    """Identifies the object in error messages."""
    keys: Mapping[str, StoredKey]

    def write(self, value: object) -> dict[str, Any]:
        return {key: getattr(value, stored_key.attribute) for key, stored_key in self.keys.items()}

    def read(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of `record` by attribute name."""
        required_keys = {key for key, stored_key in self.keys.items() if stored_key.since_version == 1}
        if missing_keys := sorted(required_keys - record.keys()):
            raise UserError(f'{self.name} lacks the key "{missing_keys[0]}"')
        if unknown_keys := sorted(record.keys() - self.keys.keys()):
            raise UserError(f'{self.name} has the unknown key "{unknown_keys[0]}"')
        return {self.keys[key].attribute: value for key, value in record.items()}
