"""What becomes of one model type."""

import contextlib
import copy
import traceback
import warnings
from dataclasses import dataclass, field

import fourstroke.transformers  # noqa: F401
import torch
import transformers
from fourstroke import _calls
from transformers.models.auto import modeling_auto

from model_sweep import checks, configs, inputs

_MOST_PARAMETERS = 65_000_000
_HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "CTC")
_TABLES = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS]
_TABLES += [modeling_auto.MODEL_MAPPING_NAMES]
_TABLES += [table for name, table in vars(modeling_auto).items() if name.startswith("MODEL_") and "_NAMES" in name]
#: The default configs of some types ask the hub for a part, and the timm ones need that library.
TYPES = sorted({name for table in _TABLES for name in table if "timm" not in name} - {"edgetam", "edgetam_video"})


@dataclass
class Verdict:
    #: "same", "refused", "own attention", "no attention", "not shrunk", or "FAILED".
    outcome: str
    medium: str = ""
    passed: list[str] = field(default_factory=list)
    #: For a check, why it was refused or how it failed.
    refused: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def _model_class(name):
    classes = next(table[name] for table in _TABLES if name in table)
    return getattr(transformers, classes if isinstance(classes, str) else classes[0])


def _build(kind, config, implementation, like=None):
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32).eval()
    if like is not None:
        model.load_state_dict(like.state_dict())
        return model
    # As models start out, attention is so even, and so many gates are shut, that a wrong mask would hardly show.
    for parameter in model.parameters():
        if parameter.ndim == 2 and parameter.is_floating_point():
            parameter.data.normal_(std=parameter.shape[1] ** -0.5)
        elif parameter.is_floating_point() and parameter.abs().max() < 1e-3:
            parameter.data.normal_(std=0.2)
    return model


def _shrink(name):
    """A model that runs with eager attention, its config, and what its inputs hold; or None."""
    found = None
    with contextlib.suppress(Exception):
        kind, default = _model_class(name), transformers.AutoConfig.for_model(name)
        for settings in configs.shrunken(default):
            with contextlib.suppress(Exception):
                config = type(default).from_dict(settings)
                with torch.device("meta"):
                    assert kind(copy.deepcopy(config)).num_parameters() < _MOST_PARAMETERS
                model = _build(kind, config, "eager")
                medium, given = next(pair for pair in inputs.candidates(model) if _runs(model, pair[1]))
                found = found if found and medium == "text" else (model, config, medium, given)
                if medium != "text" or not config.sub_configs:
                    break
    return found


@torch.no_grad()
def _runs(model, given):
    with contextlib.suppress(Exception):
        outputs = checks.outputs_of(model, given)
        return bool(outputs) and all(x.isfinite().all() for x in outputs)
    return False


def _error(ours, theirs):
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return torch.inf
    errors = [((x - y).norm() / (y.norm() + 1e-6)).nan_to_num(torch.inf) for x, y in zip(ours, theirs, strict=True)]
    return float(max(errors))


def judge(name, chosen=checks.CHECKS):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if (found := _shrink(name)) is None:
            return Verdict("not shrunk")
        eager, config, medium, given = found
        try:
            ours = _build(type(eager), config, "fourstroke", eager)
        except Exception as error:
            return _note(Verdict("refused", medium), "loading", error)
        eager.train().eval()  # which drops what a model has kept from the trial runs
        verdict = Verdict("same", medium)
        with _calls.listen() as tally:
            for check in chosen:
                _run(check, ours, eager, config, given, verdict)
                if tally.taken == 0:  # Whatever it computes, it does so without us.
                    break
    if verdict.outcome == "same" and tally.taken == 0:
        warned = any("will not call Fourstroke" in str(warning.message) for warning in caught)
        verdict.outcome = "refused" if verdict.refused else "own attention" if warned else "no attention"
        names = {type(part).__name__.replace("GatedAttention", "Gate") for part in ours.modules()}
        if verdict.outcome == "no attention" and any("Attention" in name for name in names):
            verdict.outcome, verdict.failed["loading"] = "FAILED", "Fourstroke is never called, and nothing says so"
    return verdict


def _note(verdict, step, error):
    if isinstance(error, ValueError) and "fourstroke" in str(error).lower():
        verdict.refused[step] = str(error)
    else:
        verdict.outcome, verdict.failed[step] = "FAILED", "".join(traceback.format_exception(error, limit=-2))
    return verdict


def _run(check, ours, eager, config, given, verdict):
    try:
        expected = check(eager, given)
        assert all(x.isfinite().all() for x in expected)
    except Exception:  # The model cannot do this with any attention.
        if check is checks.plain:
            _run(checks.forward, ours, eager, config, given, verdict)
        return
    try:
        result = check(ours, given)
    except Exception as error:
        if check is not checks.compiled or _compiles(eager, given):
            _note(verdict, check.__name__, error)
        return
    # A last bit can change a code by a step.
    tolerance = 1e-2 if check is checks.with_a_quantized_cache else 1e-3
    errors = [_error(result, expected)]
    if errors[0] > tolerance and check is checks.packed:
        errors.append(_error(result, checks.apart(eager, given)))
    if min(errors) > tolerance:
        with contextlib.suppress(Exception):
            errors.append(_error(result, check(_build(type(eager), config, "sdpa", eager), given)))
    if min(errors) > tolerance:
        verdict.outcome, verdict.failed[check.__name__] = "FAILED", f"the relative errors are {errors}"
    else:
        verdict.passed.append(check.__name__)


def _compiles(model, given):
    torch.compiler.reset()
    return _runs(torch.compile(model, backend="eager"), given)
