"""Who may log in: a JSON file of names, each with the Argon2 hash of its password."""

import json
import re
import secrets
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from tbps.utils.directory import atomic_file, read_json
from tbps.utils.errors import UserError

FORMAT_VERSION = 1
SHORTEST_PASSWORD, LONGEST_PASSWORD = 10, 200

_hasher = PasswordHasher()


def plain_name(typed: str) -> str:
    """A phone begins a name with a capital, and ends it with a space."""
    return unicodedata.normalize("NFKC", typed).strip().casefold()


@cache
def _nobodys_hash() -> str:
    return _hasher.hash(secrets.token_hex())


class Accounts:
    """The file is read for each request, so a change to it counts at once."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def hashes(self) -> dict[str, str]:
        """By name."""
        if not self.file.is_file():
            raise UserError(f"There is no file of users {self.file}. Make it with `tbps users {self.file} add NAME`.")
        match read_json(self.file):
            case {"format_version": version, "users": dict(users)} if version == FORMAT_VERSION:
                return users
        raise UserError(f"{self.file} is no file of `tbps users`, or needs a newer tbps. Name another.")

    def add(self, typed: str, ask_for_password: Callable[[], str]) -> None:
        """Adds a user, or changes their password."""
        if not re.fullmatch(r"\w[\w .@'-]{0,99}", name := plain_name(typed)):
            raise UserError(f"{typed!r} cannot be a name. Use up to 100 letters, digits, spaces and . @ ' -")
        if self.file.exists():
            self.hashes()
        if not SHORTEST_PASSWORD <= len(password := ask_for_password()) <= LONGEST_PASSWORD:
            raise UserError(f"A password needs from {SHORTEST_PASSWORD} to {LONGEST_PASSWORD} characters.")
        hashed = _hasher.hash(unicodedata.normalize("NFKC", password))
        self._write((self.hashes() if self.file.exists() else {}) | {name: hashed})

    def remove(self, typed: str) -> None:
        """Their sessions end too."""
        if (hashes := self.hashes()).pop(plain_name(typed), None) is None:
            raise UserError(f"{self.file} has no user {typed!r}. It has: {', '.join(hashes) or 'nobody'}.")
        self._write(hashes)

    def _write(self, hashes: dict[str, str]) -> None:
        with atomic_file(self.file) as file:
            Path(file.name).chmod(self.file.stat().st_mode if self.file.exists() else 0o600)
            file.write(json.dumps({"format_version": FORMAT_VERSION, "users": hashes}, indent=2).encode())

    def verified(self, name: str, password: str) -> str | None:
        """The user's hash, if this is their password. An unknown name takes just as long."""
        hashed = self.hashes().get(name)
        try:
            _hasher.verify(hashed or _nobodys_hash(), unicodedata.normalize("NFKC", password))
        except (VerificationError, InvalidHashError):
            return None
        return hashed
