"""What the environment and the state folder say: rules, collector, tokens."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from spendfuse.errors import ConfigurationError

Role = Literal["app", "read", "admin"]
ROLES: tuple[Role, ...] = ("app", "read", "admin")


@dataclass(frozen=True)
class Settings:
    """A program's settings."""

    home: Path
    rules_path: Path | None = None
    url: str | None = None  # without a closing slash
    app_token: str | None = field(default=None, repr=False)
    offline_allow: bool = False
    service: str = "python"
    spool_folder: Path | None = None  # set by `spendfuse run`, whose URL changes each time

    @property
    def spool(self) -> Path:
        """Where calls wait for this collector. Another's would be the wrong ledger."""
        return self.spool_folder or self.home / "spool" / self._collector_name

    @property
    def last_known(self) -> Path:
        """The file of this collector's last known rules and kills."""
        return self.home / "last-known" / f"{self._collector_name}.json"

    @property
    def _collector_name(self) -> str:
        return hashlib.sha256((self.url or "").encode()).hexdigest()[:16]

    @classmethod
    def from_environment(cls) -> Settings:
        rules, url, home = _variable("SPENDFUSE_RULES"), collector_url(), state_folder()
        if rules and url:
            raise ConfigurationError(
                "SPENDFUSE_RULES and SPENDFUSE_URL are both set; unset one. With a collector, "
                "give the rules to it: spendfuse serve --rules FILE"
            )
        offline = (_variable("SPENDFUSE_OFFLINE") or "block").lower()
        if offline not in ("allow", "block"):
            raise ConfigurationError(f"SPENDFUSE_OFFLINE is {offline!r}; write allow or block")
        return cls(
            home=home,
            rules_path=Path(rules).expanduser().absolute() if rules else None,
            url=url,
            app_token=local_token(home, "app") if url else None,
            offline_allow=offline == "allow",
            service=_service_name(),
            spool_folder=Path(spool) if (spool := _variable("SPENDFUSE_SPOOL")) else None,
        )


def state_folder() -> Path:
    """The state folder, which may not exist yet. Absolute, since a program may change folder."""
    if home := _variable("SPENDFUSE_HOME"):
        return Path(home).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("spendfuse", appauthor=False)


def collector_url() -> str | None:
    url = _variable("SPENDFUSE_URL")
    if url is None:
        return None
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    # The value is not quoted: a mistaken one may hold a password.
    if not usable or parts.query or parts.fragment or "@" in parts.netloc:
        raise ConfigurationError(
            "SPENDFUSE_URL must look like http://127.0.0.1:4380 or https://spend.example.com, "
            "with no password or query"
        )
    return url.rstrip("/")


def token_variable(role: Role) -> str:
    return f"SPENDFUSE_{role.upper()}_TOKEN"


def token_path(home: Path, role: Role) -> Path:
    return home / f"{role}-token"


def local_token(home: Path, role: Role) -> str | None:
    """The token to send. A collector takes a list, for rotation; of that, it is the first."""
    return next(iter((_token_text(home, role) or "").replace(",", " ").split()), None)


def _token_text(home: Path, role: Role) -> str | None:
    """The role's variable, else the token that a collector generated into the state folder."""
    source = token_variable(role)
    token = _variable(source)
    if token is None:
        source = str(token_path(home, role))
        try:
            token = token_path(home, role).read_text(encoding="latin-1").strip()
        except OSError:
            return None
    if not (token.isascii() and token.isprintable()):
        raise ConfigurationError(f"{source} holds characters that can't be sent as a token")
    return token or None


def local_tokens(home: Path, create: bool = False) -> dict[Role, str]:
    """The tokens at hand, by role. With `create`, those that are missing are generated, once."""
    tokens: dict[Role, str] = {}
    for role in ROLES:
        if create and _token_text(home, role) is None:
            _generate_token(home, role)
        if token := _token_text(home, role):
            tokens[role] = token
    return tokens


def write_private(path: Path, content: bytes, *, replace: bool = True) -> None:
    """Write a file that only its owner can read, so that no reader sees it half written."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        if replace:
            draft.replace(path)
        else:
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _generate_token(home: Path, role: Role) -> None:
    path = token_path(home, role)
    try:
        # Of several collectors that start together, the first to link its file wins.
        write_private(path, f"{role}-{secrets.token_urlsafe(32)}\n".encode(), replace=False)
    except OSError as error:
        raise ConfigurationError(
            f"can't write {path} ({error.strerror}); set {token_variable(role)}, "
            "or SPENDFUSE_HOME to a folder that can be written"
        ) from None
    if _token_text(home, role) is None:
        raise ConfigurationError(f"{path} is empty or can't be read; delete it to get a new token")


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _service_name() -> str:
    """The service as OpenTelemetry's variables name it, else the script or module being run."""
    if name := _variable("OTEL_SERVICE_NAME"):
        return name
    if _variable("OTEL_RESOURCE_ATTRIBUTES"):
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector

        if found := OTELResourceDetector().detect().attributes.get(SERVICE_NAME):
            return str(found)
    # The interpreter's own arguments end with the script, the module or the text of -c.
    script = sys.argv[0] if sys.argv else ""
    if script == "-m":
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    if script in ("", "-", "-c"):
        return "python"
    path = Path(script)
    return path.parent.name or "python" if path.stem == "__main__" else path.stem
