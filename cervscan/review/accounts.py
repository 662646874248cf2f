"""A file of reviewers' names, each with the Argon2 hash of a password."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import argon2

from cervscan.common.errors import CervscanError
from cervscan.common.files import write_atomically
from cervscan.results.summary import read_record, record_text

SHORTEST_PASSWORD = 10
_FORMAT_VERSION = 1
_LONGEST_NAME = 80
_HASHER = argon2.PasswordHasher()


@dataclass(frozen=True)
class _Stored:
    format_version: int
    accounts: dict[str, str]


def reviewer_name(typed: str) -> str:
    """Return a name as the log records it."""
    name = " ".join(typed.split())
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise CervscanError(f"A reviewer's name needs 1 to {_LONGEST_NAME} printable characters.")
    return name


def read_accounts(path: Path) -> dict[str, str]:
    """Return each account's hash."""
    if (stored := read_record(path, _Stored, _FORMAT_VERSION)) is None:
        raise CervscanError(f"{path}: not a file of accounts. Make one with `cervscan account`.")
    return stored.accounts


def set_account(path: Path, typed_name: str, password: str | None) -> None:
    """Add an account, change its password or, with no password, remove it."""
    accounts = read_accounts(path) if path.exists() else {}
    name = _known_as(reviewer_name(typed_name), accounts)
    if password is None:
        if accounts.pop(name, None) is None:
            raise CervscanError(f"{path}: it has no account called {name!r}. Check the name.")
    elif len(password) < SHORTEST_PASSWORD:
        raise CervscanError(
            f"That password is too short. Use {SHORTEST_PASSWORD} or more characters."
        )
    else:
        accounts[name] = _HASHER.hash(password)
    write_atomically(path, record_text(_Stored(_FORMAT_VERSION, accounts)), mode=0o600)


def verify(path: Path, typed_name: str, password: str) -> tuple[str, str] | None:
    """Return an account's name and hash, if the password is right.

    An unknown name takes as long as a known one, so that the time does not tell who has an account.
    """
    accounts = read_accounts(path)
    name = _known_as(" ".join(typed_name.split()), accounts)
    with suppress(argon2.exceptions.VerificationError, argon2.exceptions.InvalidHashError):
        _HASHER.verify(accounts.get(name, _stand_in()), password)
        return (name, accounts[name]) if name in accounts else None
    return None


def _known_as(name: str, accounts: dict[str, str]) -> str:
    return next((each for each in accounts if each.casefold() == name.casefold()), name)


@cache
def _stand_in() -> str:
    return _HASHER.hash("")
