#!/usr/bin/env python3
"""Print how far transformers, run wholly in bfloat16, strays from each checkpoint's float32 expected.json.

A GPU rounds in about as many places, so the limits for rounding in README.md are set against these figures.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from make_families import for_transformers
from random_checkpoint import Json, write_checkpoint
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel


def step_errors(model: PreTrainedModel, case: Json) -> Tensor:
    ids = torch.tensor([case["prompt"] + case["tokens"][:-1]])
    logprobs = model(ids, use_cache=False).logits[0, -len(case["tokens"]) :].float().log_softmax(-1)
    top, expected = (torch.tensor([step[field] for step in case["steps"]]) for field in ("top_ids", "top_logprobs"))
    return (logprobs.gather(1, top) - expected).abs().amax(1)


def report(folder: Path) -> None:
    config, expected = (json.loads((folder / name).read_text()) for name in ("config.json", "expected.json"))
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch), *for_transformers(config, load_file(folder / "model.safetensors")))
        model = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.bfloat16)
        runs = [step_errors(model, case) for case in expected["cases"]]
    median, steps = max(run.median() for run in runs), torch.cat(runs)
    tail = steps.quantile(0.9, interpolation="higher")
    print(f"{folder.name}: median {median:.3f}, 90th percentile {tail:.3f}, worst {steps.max():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", type=Path, nargs="+", help="folders of checkpoints that are not quantised")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for folder in parser.parse_args().checkpoints:
        report(folder)


if __name__ == "__main__":
    main()
