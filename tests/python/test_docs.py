"""The examples in the README and the manual run as they stand: each page's in order, in an empty folder.

A block that cannot run in a test says why after its language, as in ```sh needs=minutes. It is still checked as far
as can be: Python is compiled, our command's flags are parsed, and make's targets are looked up.
Links, the files that a page names, the index and the chart are checked too.
"""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import chart
import fourstroke as fs
import numpy as np
import pytest
import safetensors.numpy
from fourstroke._tools import cli
from fourstroke._tools.cli import selftest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("integrations/*/README.md"))]
MAKEFILES = [ROOT / "Makefile", ROOT / "packaging/targets.mk", *ROOT.glob("integrations/*/targets.mk")]
NEEDS = ("build", "download", "gpu", "minutes", "npu")
#: Excerpts and output, which are no programs.
SHOWN = ("cmake", "cpp", "text")
OPTIONAL_PACKAGES = ("torch", "transformers")
SOURCE_FOLDERS = ("bench", "docs", "examples", "include", "integrations", "packaging", "python", "src", "tests")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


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


def run_c(code):
    library = Path(fs.get_library_path())
    Path("example.c").write_text(code)
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", f"-I{fs.get_include()}", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", *flags, "example.c", library, "-o", "example"], check=True)
    subprocess.run(["./example"], check=True)


@each_page
def test_the_examples_of_a_page_run(page, folder):
    names, absent = {}, set()
    for label, code in re.findall(r"^ *```(.*?)\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        language, _, needs = label.partition(" needs=")
        assert language in ("c", "python", "sh", *SHOWN) and needs in ("", *NEEDS), label
        if language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                run_command(line, needs)
        elif language == "c" and shutil.which("cc"):
            run_c(code)
        elif language == "c":
            absent.add("cc")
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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_of_a_page_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)", prose(page)) if not leads_somewhere(link)] == []


@each_page
def test_the_sources_that_a_page_names_exist(page):
    """A page may give only the end of a path. NAME stands for a file that the reader is to write."""
    sources = [path.as_posix() for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    names = re.findall(r"`((?:\w+/)+\w+\.(?:h|cpp|cu|py))`", prose(page))
    assert [name for name in names if "NAME" not in name and not any(s.endswith(f"/{name}") for s in sources)] == []


def test_the_pages_that_the_sources_name_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.*")]
    texts = [file.read_text("utf-8") for file in files if file.suffix in (".h", ".cpp", ".cu", ".py", ".mk", ".sh")]
    names = {name for text in texts for name in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert names and [name for name in names if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    index = PAGES[0].read_text("utf-8").partition("## Documentation")[2]
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in index] == []


def test_the_chart_shows_the_figures_of_the_table():
    assert str(chart.read_ratios()).encode() in (ROOT / "docs/images/whole-jobs.png").read_bytes(), "run bench/chart.py"
