"""What the benchmarks of whole jobs in transformers share."""

import argparse
import inspect

import torch
import transformers

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_tokens(name):
    """A long text that every installation of Python has, in the tokens of the model of this name."""
    return transformers.AutoTokenizer.from_pretrained(name)(inspect.getsource(argparse), verbose=False).input_ids


def run(jobs, parser, argv):
    """Runs the jobs that the command line names. Each takes the flags, and says whether its results agreed."""
    named = {job.__name__: job for job in jobs}
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"{' or '.join(named)}; default: all")
    args = parser.parse_args(argv)
    if unknown := set(args.jobs) - set(named):
        parser.error(f"no job is called {unknown.pop()}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        agreed = [named[name](args) for name in args.jobs or named]
    return 0 if all(agreed) else 1
