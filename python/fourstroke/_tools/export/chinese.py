"""Puts a design report into Chinese, the language of the method, by the phrases of chinese.tsv."""

import functools
import re
from pathlib import Path


@functools.cache
def _phrases() -> list[tuple[re.Pattern[str], str]]:
    """Each line is an English phrase, a tab and its translation. {} stands for a figure, a name or another phrase."""
    lines = Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines()
    pairs = [line.split("\t") for line in lines]
    return [(re.compile("(.+?)".join(map(re.escape, english.split("{}")))), chinese) for english, chinese in pairs]


def _phrase(text: str) -> str:
    for pattern, chinese in _phrases():
        if match := pattern.fullmatch(text):
            return chinese.format(*map(_phrase, match.groups()))
    # The last item of the checklist is a list of decisions, each with its reason in brackets.
    return re.sub(r"(?<=\w \()[^()]+(?=\)(;|$))", lambda reason: _phrase(reason[0]), text)


def _line(line: str) -> str:
    if line.startswith("| "):
        return "|".join(f" {_phrase(cell.strip())} " if cell else "" for cell in line.split("|"))
    text = line.lstrip("#- ")
    return line.removesuffix(text) + _phrase(text)


def translate(report: str) -> str:
    return "".join(_line(line) + "\n" for line in report.splitlines())
