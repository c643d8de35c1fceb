"""A preprocessed file as the tokens of the user's own code, which can be changed without moving any line."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

_MARKER = re.compile(r'^# (\d+) "((?:[^"\\\n]|\\.)*)"([ \d]*)\n', re.MULTILINE)
_TOKEN = re.compile(
    r"""^\#.*                                         # a pragma
    | (?:u8|[uUL])?R"(?P<end>[^(\s]*)\((?s:.*?)\)(?P=end)"
    | "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*'
    | \d(?:'?[\w.])* | \w+ | :: | -> | \S""",
    re.MULTILINE | re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_OPENERS = {closer: opener for opener, closer in _CLOSERS.items()}


@dataclass(slots=True)
class Token:
    text: str
    start: int
    file: str
    line: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class Source:
    def __init__(self, preprocessed: str, foreign: tuple[str, ...]) -> None:
        """Files in the `foreign` folders, and the system's headers, are not the user's."""
        self.preprocessed = preprocessed
        self.files: set[str] = set()
        self.tokens = list(self._read(foreign))
        self.words = [token.text for token in self.tokens]
        self._changes: dict[int, str] = {}

    def _read(self, foreign: tuple[str, ...]) -> Iterator[Token]:
        text, system = self.preprocessed, set()
        markers = list(_MARKER.finditer(text))
        for marker, end in zip(markers, [*(marker.start() for marker in markers[1:]), len(text)], strict=False):
            line, file, flags = int(marker[1]), _unescape(marker[2]), marker[3].split()
            if "1" in flags and "3" in flags:  # A system header begins.
                system.add(file)
            if file in system or file.startswith(("<", *foreign)):
                continue
            self.files.add(file)
            position = marker.end()
            for match in _TOKEN.finditer(text, position, end):
                line += text.count("\n", position, match.start())
                position = match.start()
                if not match[0].startswith("#"):
                    yield Token(match[0], position, file, line)

    def word(self, index: int) -> str:
        return self.words[index] if 0 <= index < len(self.words) else ""

    def find(self, *words: str) -> list[int]:
        """Where these words follow each other."""
        first, wanted = words[0], list(words)
        return [i for i, word in enumerate(self.words) if word == first and self.words[i : i + len(words)] == wanted]

    def partner(self, index: int) -> int:
        """The bracket that matches this one, to its right or its left. An angle without one stands for itself."""
        own = self.words[index]
        other, step = (_CLOSERS[own], 1) if own in _CLOSERS else (_OPENERS[own], -1)
        is_angle, position, depth = own in "<>", index, 0
        while (word := self.word(position)) and not (is_angle and word in (";", "{", "}")):
            if is_angle and word == ("(" if step == 1 else ")"):
                position = self.partner(position)
            elif position == index or not (is_angle and self._is_operator(position)):
                depth += (word == own) - (word == other)
            if depth == 0:
                return position
            position += step
        if is_angle:
            return index
        raise ValueError(f"{self.tokens[index].place}: this '{own}' has no '{other}'")

    def _is_operator(self, index: int) -> bool:
        """Whether an angle is part of <<, <= or >=."""
        start = self.tokens[index].start
        return self.preprocessed.startswith(("<<", "<=", ">="), start) or self.preprocessed.startswith("<<", start - 1)

    def start_of_name(self, last: int) -> int:
        """Of the name that ends at `last`, with its scopes and template arguments. It may be an element or a member."""
        word = self.word(last)
        if word == ")":
            return self.partner(last)
        if word in (">", "]"):
            return self.start_of_name(self.partner(last) - 1)
        before = last - (2 if self.word(last - 1) == "template" else 1)
        if self.word(before) not in ("::", ".", "->"):
            return last
        owner = self.word(before - 1)
        has_owner = owner in (">", "]") or (owner.isidentifier() and owner not in ("return", "else", "do", "void"))
        return self.start_of_name(before - 1) if has_owner else before

    def spelling(self, first: int, end: int) -> str:
        """Those tokens on one line."""
        tokens = self.tokens
        return "".join(
            (" " if i > first and tokens[i].start > tokens[i - 1].end else "") + self.words[i]
            for i in range(first, end)
        )

    def remove(self, first: int, last: int) -> None:
        self._changes |= dict.fromkeys(range(first, last + 1), "")

    def surround(self, index: int, before: str = "", after: str = "") -> None:
        self._changes[index] = before + self._changes.get(index, self.words[index]) + after

    def text(self) -> str:
        parts, position = [], 0
        for index, replacement in sorted(self._changes.items()):
            parts += [self.preprocessed[position : self.tokens[index].start], replacement]
            position = self.tokens[index].end
        return "".join([*parts, self.preprocessed[position:]])


def _unescape(name: str) -> str:
    """A file's name is written as a C string."""
    return os.fsdecode(os.fsencode(name).decode("unicode_escape").encode("latin-1"))
