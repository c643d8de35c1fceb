"""The examples in the manual run as they stand."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["serving.md", "quantization.md"])
def test_the_examples_of_a_page_run_in_order(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})
