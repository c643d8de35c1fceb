"""The examples in the README and the manual run as they stand: each page's in order, in an empty folder.

A block that cannot run in a test says why after its language, as in ```sh needs=minutes. It is still checked as far
as can be: Python is compiled, our command's flags are parsed, and make's targets are looked up.
"""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from fourstroke._tools import cli
from fourstroke._tools.cli import selftest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MAKEFILES = [ROOT / "Makefile", ROOT / "packaging/targets.mk", *ROOT.glob("integrations/*/targets.mk")]
NEEDS = ("build", "download", "gpu", "minutes", "npu")
#: Excerpts and output, which are no programs.
SHOWN = ("cmake", "cpp", "text")
OPTIONAL_PACKAGES = ("torch", "transformers")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that the examples name, and as torchrun would start a group of one."""
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps({"hidden_size": 1024, "num_attention_heads": 8}))
    safetensors.numpy.save_file(dict.fromkeys("qkv", np.ones((1, 16, 2, 8), np.float32)), "layer.safetensors")
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    first = next(selftest._problems())
    monkeypatch.setattr(selftest, "_problems", lambda: [first])  # test_cli.py runs them all


def run_command(line, needs):
    words = shlex.split(line, comments=True)
    while needs and words and "=" in words[0]:  # a variable of the environment
        del words[0]
    if words[:1] == ["fourstroke"] and needs:
        cli._parser().parse_args(words[1 : words.index(">") if ">" in words else None])
    elif words[:1] == ["fourstroke"]:
        assert cli.main(words[1:]) == (1 if "# fails" in line else 0), line
    elif words:
        assert needs, f"{line!r} is not our command, so its block has to say what it needs"
        for target in (word for word in words[1:] if words[0] == "make" and "=" not in word):
            assert any(re.search(f"^{target}:", file.read_text(), re.MULTILINE) for file in MAKEFILES), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, folder):
    names, absent = {}, set()
    for label, code in re.findall(r"^ *```(.*?)\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        language, _, needs = label.partition(" needs=")
        assert language in ("python", "sh", *SHOWN) and needs in ("", *NEEDS), label
        if language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                run_command(line, needs)
        elif language == "python":
            program = compile(code, page.name, "exec")
            try:
                if not needs:
                    exec(program, names)
            except ModuleNotFoundError as error:
                if error.name not in OPTIONAL_PACKAGES:
                    raise
                absent.add(error.name)
    if absent:
        pytest.skip(f"some examples need {', '.join(absent)}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
