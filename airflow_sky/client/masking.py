"""Hides secret values in text that came from a server or a job."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable

_NONE = frozenset[str]()  # a triggerer holds thousands of maskers
_SHORTEST_PART = 5  # a shorter line of a secret is hidden only where it stands as that line would
_UNMISTAKABLE = 12  # characters; a shorter secret turns up in other text by chance
_SHORTEST_RARE = 8  # characters; a shorter word or number is taken for a common one
_STOCK_PASSWORDS = ("postgres", "password", "minioadmin", "localhost")  # which are common words too
_LINE_START, _LINE_END = r"(?:(?<=\) )|(?<![^\n]))[ \t]*", r"(?![^\n])"  # a job's lines have a prefix in parentheses
_NAMED_ESCAPES = dict(zip("\0\a\b\t\n\v\f\r\x1b\x85\xa0\u2028\u2029", [*"0abtnvfr", "[eE]", *"N_LP"], strict=True))
# How a single quote stands between single quotes: in a shell, in shlex, and in YAML.
_QUOTED_QUOTE = [r"'\\{1,2}''", r"""'\\?"'\\?"'""", "''"]


class Shape(str):
    """A regular expression, for a secret whose value is not known."""


class LooseShape(Shape):
    """A shape that harmless text has too."""


class Masker:
    """Replaces each secret with ``***``: whole, line by line, and as shells, JSON, Python, YAML and URLs escape it."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = frozenset(secret for secret in secrets if secret.strip()) or _NONE
        self._shapes = sorted(secret for secret in self.secrets if isinstance(secret, Shape))
        self.values = self.secrets.difference(self._shapes) if self._shapes else self.secrets

    def __call__(self, text: str) -> str:
        if not self.secrets:
            return text
        patterns = [spell(part) for part, clue, spell in self._wanted if clue in text and len(part) <= len(text)]
        return hide(text, [*patterns, *self._shapes])

    def including(self, secrets: Iterable[str]) -> Masker:
        """Return a masker that also hides these secrets."""
        both = Masker([*self.secrets, *secrets])
        return self if both.secrets == self.secrets else both

    def is_in(self, *texts: str) -> bool:
        """Return whether any text surely holds a secret. Use it where a false alarm costs more than a ``***``."""
        whole, together = set(map(str.strip, self.values)), "\n".join(texts)
        parts = [
            part for part in self._parts if (part in whole or len(part) >= _UNMISTAKABLE) and _clue(part) in together
        ]
        shapes = _any_of(*(shape for shape in self._shapes if not isinstance(shape, LooseShape)))
        return bool(shapes.search(together) or (parts and any(map(_any_of(*map(_not_by_chance, parts)).search, texts))))

    @functools.cached_property
    def _parts(self) -> list[str]:
        lines = {line for secret in self.values for line in _lines(secret) if len(line) >= _SHORTEST_PART}
        return sorted(lines.union(map(str.strip, self.values)), key=lambda part: (-len(part), part))

    @functools.cached_property
    def _wanted(self) -> list[tuple[str, str, Callable[[str], str]]]:
        """Each text to hide, its clue, and what makes its pattern. Most lines have no clue, and need no pattern."""
        wanted: list[tuple[str, Callable[[str], str]]] = [(part, _spellings) for part in self._parts]
        wanted += [found for secret in sorted(self.values) for found in _short_lines(secret)]
        return [(part, _clue(part), spell) for part, spell in wanted]


class HideAll(Masker):
    """A masker that lets no text through, for where a job's secrets are not known."""

    def __call__(self, text: str) -> str:
        return ""

    def including(self, secrets: Iterable[str]) -> Masker:
        return self


def hide(text: str, patterns: Iterable[str]) -> str:
    """Replace all that any pattern matches with ``***``. Matches that overlap, also of one pattern, are one."""
    spans = []
    for pattern in map(_any_of, patterns):
        found = pattern.search(text)
        while found:
            spans.append(found.span())
            found = pattern.search(text, found.start() + 1)
    shown, at = [], 0
    for start, end in sorted(spans):
        if start >= at:
            shown += [text[at:start], "***"]
        at = max(at, end)
    return "".join([*shown, text[at:]])


def _lines(secret: str) -> list[str]:
    return [line.strip() for line in secret.splitlines() if line.strip()]


def _clue(text: str) -> str:
    """Return the longest piece that every spelling of the text has."""
    return max(re.findall(r"[A-Za-z0-9]+", text), key=len, default="")


@functools.lru_cache(maxsize=1024)
def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")


def _between(start: str, end: str, line: str) -> str:
    return start + _spellings(line) + end


def _short_lines(secret: str) -> Iterable[tuple[str, Callable[[str], str]]]:
    """Yield the short lines of a multi-line secret, each with the function that makes its pattern.

    A secret's first line ends a line of the log, its last starts one, and those between do both.
    """
    lines = _lines(secret)
    for index, line in enumerate(lines if len(lines) > 1 else ()):
        if len(line) < _SHORTEST_PART and any(map(str.isalnum, line)):  # a "{" gives nothing away
            start, end = _LINE_START if index else r"(?<!\w)", _LINE_END if index < len(lines) - 1 else r"(?!\w)"
            yield line, functools.partial(_between, start, end)


def _not_by_chance(secret: str) -> str:
    pattern = _spellings(secret)
    if len(secret) >= (_UNMISTAKABLE if secret.isdigit() else _SHORTEST_RARE) and secret not in _STOCK_PASSWORDS:
        return pattern
    shortest = _SHORTEST_RARE if secret.isalpha() or secret.isdigit() else _SHORTEST_PART
    if len(secret) < shortest or secret in _STOCK_PASSWORDS:  # alone, or as a URL's password
        return rf"\A{pattern}\Z|:{pattern}@"
    return rf"(?<![^\W_]){pattern}(?![^\W_])"


@functools.lru_cache(maxsize=1024)
def _spellings(text: str) -> str:
    """Return a pattern for the text, in which each character that is no letter or digit may be escaped in any way."""
    pieces = []
    for character, run in itertools.groupby(text):
        count = len(list(run))
        if character == "\\":  # as one piece, or there would be very many ways to match them
            pieces.append(rf"(?:\\|%5[cC]){{{count},{4 * count}}}")
        else:
            pieces.append(_spellings_of_character(character) * count)
    return "".join(pieces)


@functools.lru_cache(maxsize=1024)
def _spellings_of_character(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    utf8, utf16 = character.encode(errors="surrogatepass"), character.encode("utf-16-be", "surrogatepass")
    backslash = r"\\{1,2}"
    numbered = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(f"{backslash}{byte:03o}" for byte in utf8),
        "".join(f"{backslash}x{byte:02x}" for byte in utf8),
        "".join(f"{backslash}u{utf16[at : at + 2].hex()}" for at in range(0, len(utf16), 2)),
        f"{backslash}(?:x|u0*){ord(character):02x}",
    ]
    forms = [*(_QUOTED_QUOTE if character == "'" else ()), r"\\{0,3}" + re.escape(character)]
    forms.append(f"(?i:{'|'.join(dict.fromkeys(numbered))})")
    if character in _NAMED_ESCAPES:
        forms.append(backslash + _NAMED_ESCAPES[character])
    forms += {" ": [r"\+"], "\n": [" "]}.get(character, [])  # in a form's data; after `echo $SECRET`
    return f"(?:{'|'.join(forms)})"
