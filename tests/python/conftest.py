import os

import pytest

# NumPy's BLAS threads spin beside ours after every norm, and the oracles' products are too small to gain from them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
def calls(monkeypatch):
    """The q, k and v of each forward pass that the extension computes. Seeds PyTorch, and renews patch()'s warnings."""
    import torch
    from fourstroke import _core
    from fourstroke.torch import _limits

    def attention(*arguments, original=_core.attention):
        result = original(*arguments)
        seen.append(arguments[:3])
        return result

    seen = []
    torch.manual_seed(0)
    monkeypatch.setattr(_limits, "_reasons_given", set())
    monkeypatch.setattr(_core, "attention", attention)
    return seen
