"""Puts every causal and image-text type of the installed transformers on trial, and writes docs/models.md."""

import logging
import multiprocessing
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import transformers

from tests.models.settings import UNBUILDABLE
from tests.models.table import PAGE, models_page
from tests.models.tiny import TYPES, build_tiny
from tests.models.trial import run_trial

LEAST_EXACT = {"causal": 155, "image-text": 50}


def try_type(name):
    """Returns the outcome, or a traceback."""
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    logging.getLogger("kvgauge").addHandler(logging.NullHandler())
    try:
        return run_trial(build_tiny(*name))
    except Exception:
        return traceback.format_exc()


def main():
    names = [(task, each) for task, types in TYPES.items() for each in types if each not in UNBUILDABLE]
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork")) as pool:
        outcomes = dict(zip(names, pool.map(try_type, names, chunksize=4), strict=True))
    if failures := {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}:
        for (task, model_type), failure in failures.items():
            print(f"{model_type} ({task}) is wrong, crashes or bypasses the cache:\n{failure}")
        sys.exit(f"{len(failures)} of {len(names)} types failed")
    PAGE.write_text(models_page(outcomes))
    for task, least in LEAST_EXACT.items():
        exact = sum(its_task == task and not outcome.refusal for (its_task, _), outcome in outcomes.items())
        print(f"{task}: {exact} of {len(TYPES[task])} types are exact with reuse")
        if exact < least:
            sys.exit(f"that is fewer than {least}")


if __name__ == "__main__":
    main()
