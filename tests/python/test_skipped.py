"""The last words of `make test`."""

import subprocess
import sys
from pathlib import Path

FILES = {
    "test_whole.py": "import pytest\npytest.importorskip('torch_that_is_absent')",
    "test_gpu.py": "import pytest\ndef test(): pytest.skip('needs a GPU')",
    "test_odd.py": "import pytest\ndef test(): pytest.skip('needs pkg-config')",
    "test_ran.py": "import pytest\ndef test(): pass\n@pytest.mark.xfail\ndef test_torch(): assert False",
}


def test_each_skipped_file_is_named_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--junit-xml=report.xml"], cwd=tmp_path, check=True)
    script = Path(__file__).parents[1] / "skipped.py"
    said = subprocess.check_output([sys.executable, script, tmp_path / "report.xml"], text=True)
    assert ": whole\n    make test EXTRAS=dev\n" in said
    assert ": gpu\n    on a machine with an NVIDIA GPU" in said
    assert ": odd\n    not here: needs pkg-config\n" in said
    assert said.count("Skipped") == 3
