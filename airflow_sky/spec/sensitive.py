"""Finds the files that must not leave the worker: its own credentials, and any private key."""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.reading import read_file

_IN_THE_HOME = (
    *(".aws", ".azure", ".boto", ".cloudflare", ".config/gcloud", ".docker", ".kube", ".lambda_cloud", ".nebius"),
    *(".oci", ".runpod", ".s3cfg", ".sky", ".cache/huggingface/token", ".config/gh", ".config/rclone"),
    *(".git-credentials", ".gnupg", ".netrc", ".pgpass", ".pypirc", ".ssh", ".vault-token"),
)
_OF_AIRFLOW = (
    *("airflow.cfg", "airflow.db", "webserver_config.py"),
    *("simple_auth_manager_passwords.json.generated", "standalone_admin_password.txt"),
)
_OF_THE_MACHINE = ("/proc/self/environ", "/run/secrets", "/var/run/secrets")
_NAME_FILES = (
    *("AIRFLOW_CONFIG", "AWS_CONFIG_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_WEB_IDENTITY_TOKEN_FILE", "AZURE_FEDERATED_TOKEN_FILE", "BOTO_CONFIG", "CLOUDSDK_AUTH_ACCESS_TOKEN_FILE"),
    *("CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE", "GOOGLE_APPLICATION_CREDENTIALS", "HF_TOKEN_PATH", "KUBECONFIG"),
    *("NETRC", "PGPASSFILE", "SKYPILOT_GLOBAL_CONFIG"),
)
# Such a folder may be one that has other things too, as /tmp has.
_NAME_FOLDERS = {
    "AZURE_CONFIG_DIR": ("msal_token_cache.json", "service_principal_entries.json"),
    "CLOUDSDK_CONFIG": ("access_tokens.db", "application_default_credentials.json", "credentials.db"),
    "DOCKER_CONFIG": ("config.json",),
    "HF_HOME": ("token",),
}
# How Airflow's settings name its database, and the files of its connections and Variables.
_IN_SETTINGS = re.compile(r"""sqlite[\w+]*:///(/[^\s?]+)|(?:connections|variables)_file_path["']: *["']([^"']+)""")
_PUBLIC = re.compile(r"(\.pub|/known_hosts|/authorized_keys|/ca\.crt|/namespace)$")
_MAY_HOLD_A_KEY = {
    *("", ".bak", ".cfg", ".conf", ".env", ".ini", ".jks", ".json", ".jwt", ".key", ".p12", ".p8", ".pem", ".pfx"),
    *(".ppk", ".priv", ".rsa", ".token", ".toml", ".txt", ".yaml", ".yml"),
}
_KEYS = [
    re.compile(it)
    for it in (
        rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[nr])+(?:[A-Za-z0-9+/]{40}|Proc-Type)",
        rb"PuTTY-User-Key-File-\d",
        rb"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01[\x01\x02]",  # a key in PKCS #12, as opposed to a certificate
        rb"\x2b\x06\x01\x04\x01\x2a\x02\x11\x01\x01",  # a key in a Java key store
        rb"client-key-data: *LS0t",  # a kubeconfig
        rb'"refresh_token": *"1//',  # a user's login to Google
        rb"(?:secret_access_key|SECRET_ACCESS_KEY)\W{1,5}(?![\w/+]*EXAMPLE)(?=[a-z/+0-9]*[A-Z])[A-Za-z0-9/+]{40}\b",
        rb"\AeyJ[\w-]+\.eyJ[\w-]+\.[\w-]+\s*\Z",  # a web identity's token
        rb"\turl = https?://(?:[^/\s:@]*:|gh[opsu]_|github_pat_|glpat-)[^/\s@]+@",  # a login in .git/config
        rb"\textraheader = (?i:authorization)",
    )
]
# How a file of settings, a connection string or a URL holds a secret. A reference, such as `${NAME}`, is none.
_WRITTEN_SECRET = re.compile(
    r"""(?ix) ://[^/\s:@]{0,200}:[^/\s@${]{1,500}@ | hooks\.slack\.com/ | /webhooks?/\w
    | (passw(or)?d|pwd) ["']?[ ]*[:=][ ]*["']? (?!null\b|none\b) [^\s"'$%:<?{]
    | (key|secret|sig|token) ["']?[ ]*[:=][ ]*["']? (?=[\w%+/.-]{0,40}\d) [\w%+/.-]{16}"""
)
_LOGIN = re.compile(r"://[^/\s]{1,500}@")
SECRET_NAME = re.compile(r"(?i)(^|[._])(api_?key|access_key|private_key|credentials?|passw(or)?d|secret|token)(_|$)")
_DOTENV = re.compile(r"(?!.*\b(example|sample|template|dist)\b)(.*\.env|\.env\..*)")
# A line of such a file. A small number, a switch, a reference and a tokenizer's `<pad>` or `[SEP]` are no secrets.
_SETS_A_SECRET = re.compile(
    r"""(?ix) ( token|secret|passw(or)?d|passphrase|(api|access|secret|private)_?key | (\b|_)pass | \wpwd )
        [ ]*=[ ]*["']? (?!(\d{0,5}|true|false|yes|no|on|off|none|null)["']?\s*(\#|$)) [^\s"'$<\[]
    | key [ ]*=\S{0,40} [a-z0-9]{20}"""
)
_KEY_SIZES, _COPY_SIZES = range(60, 30_000), range(60, 1_000_000)
_SHOWN, _SHORTEST_ENV = 3, 8


class Sensitive:
    """Knows the worker's credentials by their paths, and by their content where a link or a copy has another path."""

    def __init__(self) -> None:
        places = {os.path.realpath(it) for it in _places()}
        self._starts = tuple(f"{it}/" for it in places)
        self._by_size: dict[int, list[str]] = {}
        for path in (it for place in places for it in _files_at(place) if not _PUBLIC.search(it)):
            with contextlib.suppress(OSError):
                self._by_size.setdefault(os.stat(path).st_size, []).append(path)

    def is_own(self, path: str, size: int) -> bool:
        """Return whether the file at a real path is one of the worker's credentials."""
        if f"{path}/".startswith(self._starts):
            return not _PUBLIC.search(path)
        return any(_is_same(path, it, size) for it in self._by_size.get(size, ()))

    def check(
        self, sizes: Mapping[str, int], where: str, advice: str, may_be_key: bool = False, in_folder: bool = False
    ) -> None:
        """Refuse these files, which are given by their real paths, if any is the worker's own or holds a key.

        A ``.env`` with a secret is refused only ``in_folder``. Whoever names the file itself means it to go.
        """
        if found := [path for path, size in sizes.items() if self.is_own(path, size)]:
            what = "the Airflow worker's own credentials"
        elif found := [path for path, size in sizes.items() if not may_be_key and holds_a_key(path, size)]:
            what = "a private key or a login"
        elif found := [path for path, size in sizes.items() if in_folder and _is_dotenv_with_a_secret(path, size)]:
            what = "a file of variables with a password or a token"
        else:
            return
        some = ", ".join(found[:_SHOWN]) + (f" and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else "")
        raise SkyConfigError(
            f"{where}: this would upload {what} ({some}). {advice} "
            "Give the job what it needs in `secrets` or `credentials`."
        )


def holds_a_key(path: str, size: int) -> bool:
    """Return whether a file has a private key, a cloud's key or a login to git in it."""
    name = os.path.basename(path).lower()
    if size in _KEY_SIZES and (os.path.splitext(name)[1] in _MAY_HOLD_A_KEY or name.startswith((".env", "id_"))):
        with contextlib.suppress(SkyConfigError):
            return is_a_key(read_file(Path(path)))
    return False


def is_a_key(content: bytes) -> bool:
    return any(it.search(content) for it in _KEYS)


def spells_a_secret(text: str) -> bool:
    """Return whether a text gives a password or a key its value."""
    return bool(_WRITTEN_SECRET.search(text))


def looks_secret(name: str, text: str) -> bool:
    """Return whether a text is named like a secret, is a URL with a login, or spells out a secret."""
    return bool(SECRET_NAME.search(name) or _LOGIN.search(text)) or spells_a_secret(text)


def is_a_secret_env(name: str, text: str) -> bool:
    """Return whether an env's value must not be stored. A short one is a setting, such as TOKEN_LIMIT=512."""
    return len(text) >= _SHORTEST_ENV and looks_secret(name, text)


def _is_dotenv_with_a_secret(path: str, size: int) -> bool:
    if size < _KEY_SIZES.stop and _DOTENV.fullmatch(os.path.basename(path).lower()):
        with contextlib.suppress(SkyConfigError):
            lines = read_file(Path(path)).decode(errors="replace").splitlines()
            settings = (it for it in lines if not it.lstrip().startswith("#"))
            return any(_SETS_A_SECRET.search(it) or spells_a_secret(it.partition("=")[2]) for it in settings)
    return False


def _places() -> Iterator[str]:
    airflow = os.path.expanduser(os.getenv("AIRFLOW_HOME") or "~/airflow")
    named = [it for name in _NAME_FILES for it in os.getenv(name, "").split(os.pathsep)]
    named += [f"{folder}/{it}" for name, files in _NAME_FOLDERS.items() if (folder := os.getenv(name)) for it in files]
    named += [f"{airflow}/{it}" for it in _OF_AIRFLOW]
    settings = [value for name, value in os.environ.items() if name.startswith("AIRFLOW__")]
    with contextlib.suppress(OSError):
        config = Path(os.getenv("AIRFLOW_CONFIG") or f"{airflow}/airflow.cfg").expanduser()
        settings += [it for it in config.read_text(errors="replace").splitlines() if not it.startswith("#")]
    named += ["".join(it) for it in _IN_SETTINGS.findall("\n".join(settings))]
    files = [it for it in map(os.path.expanduser, named) if os.path.isfile(it)]
    yield from (it + end for it in files for end in ("", "-journal", "-wal"))  # SQLite keeps recent rows beside it
    yield from (os.path.expanduser(f"~/{it}") for it in _IN_THE_HOME)
    yield from _OF_THE_MACHINE


def _files_at(place: str) -> list[str]:
    """List a file, or the files at the top of a folder, which is where credentials are."""
    try:
        return [it.path for it in os.scandir(place) if it.is_file()]
    except OSError:
        return [place]


def _is_same(path: str, other: str, size: int) -> bool:
    try:
        return os.path.samefile(path, other) or (size in _COPY_SIZES and filecmp.cmp(path, other, shallow=False))
    except OSError:
        return False
