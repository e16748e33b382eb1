"""The two files of a login: the users with their passwords' Argon2 hashes, and the log of who asked for what."""

import json
import os
import re
import secrets
import unicodedata
from collections.abc import Callable
from datetime import datetime
from functools import cache
from pathlib import Path

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from tbps.utils import UserError, atomic_file, read_json, refusing

USERS_FORMAT = 1
AUDIT_FORMAT = 1
SHORTEST_PASSWORD = 10
LONGEST_PASSWORD = 200

_hasher = PasswordHasher()


@cache
def _nobodys_hash() -> str:
    return _hasher.hash(secrets.token_hex())


class Accounts:
    """The file of users. It is read for each request, so a change to it counts at once."""

    def __init__(self, file: Path) -> None:
        self.file = file

    @staticmethod
    def normalised(typed: str) -> str:
        """Returns a name as it is stored. A phone begins one with a capital, and ends it with a space."""
        return unicodedata.normalize("NFKC", typed).strip().casefold()

    def hashes(self) -> dict[str, str]:
        """Reads each user's password hash, by name."""
        if not self.file.is_file():
            raise UserError(f"There is no file of users {self.file}. Make it with `tbps users {self.file} add NAME`.")
        match read_json(self.file):
            case {"format_version": version, "users": dict(users)} if version == USERS_FORMAT:
                return users
        raise UserError(f"{self.file} is no file of `tbps users`, or needs a newer tbps. Name another.")

    def add(self, typed: str, ask_for_password: Callable[[], str]) -> None:
        """Adds a user, or changes their password."""
        name = self.normalised(typed)
        if not re.fullmatch(r"\w[\w .@'-]{0,99}", name):
            raise UserError(f"{typed!r} cannot be a name. Use up to 100 letters, digits, spaces and . @ ' -")
        if self.file.exists():
            self.hashes()  # refuses any other kind of file before the password is asked for
        password = ask_for_password()
        if not SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD:
            raise UserError(f"A password needs from {SHORTEST_PASSWORD} to {LONGEST_PASSWORD} characters.")
        hashed = _hasher.hash(unicodedata.normalize("NFKC", password))
        self._write((self.hashes() if self.file.exists() else {}) | {name: hashed})

    def remove(self, typed: str) -> None:
        """Removes a user, whose sessions then end too."""
        hashes = self.hashes()
        if hashes.pop(self.normalised(typed), None) is None:
            raise UserError(f"{self.file} has no user {typed!r}. It has: {', '.join(hashes) or 'nobody'}.")
        self._write(hashes)

    def _write(self, hashes: dict[str, str]) -> None:
        with atomic_file(self.file) as file:
            Path(file.name).chmod(self.file.stat().st_mode if self.file.exists() else 0o600)
            file.write(json.dumps({"format_version": USERS_FORMAT, "users": hashes}, indent=2).encode())

    def verify(self, name: str, password: str) -> str | None:
        """Returns the user's hash, if this is their password. An unknown name takes just as long."""
        hashed = self.hashes().get(name)
        try:
            _hasher.verify(hashed or _nobodys_hash(), unicodedata.normalize("NFKC", password))
        except (VerificationError, InvalidHashError):
            return None
        return hashed


def write_audit(log: Path, **event: object) -> None:
    """Appends a line of JSON, before a request is answered. The log is opened each time, so it can be rotated."""
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    line = json.dumps({"time": now, **event, "format_version": AUDIT_FORMAT}) + "\n"
    with (
        refusing("The audit log cannot be written", "Nothing is served until it can.", OSError),
        open(log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file,
    ):
        file.write(line.encode())
