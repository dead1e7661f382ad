#!/usr/bin/env python3
"""Print how far transformers, run wholly in bfloat16, strays from each checkpoint's float32 expected.json.

A GPU rounds in about as many places, so the limits for rounding in README.md are set against these figures.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from make_families import for_transformers
from random_checkpoint import Json, write_checkpoint
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def step_errors(model: PreTrainedModel, case: Json) -> Tensor:
    ids = torch.tensor([case["prompt"] + case["tokens"][:-1]])
    logprobs = model(ids, use_cache=False).logits[0, -len(case["tokens"]) :].float().log_softmax(-1)
    top, expected = (torch.tensor([step[field] for step in case["steps"]]) for field in ("top_ids", "top_logprobs"))
    return (logprobs.gather(1, top) - expected).abs().amax(1)


def attend_to_bf16(module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
    return sdpa_attention_forward(module, query, key.bfloat16().float(), value.bfloat16().float(), *rest, **named)


def report(folder: Path, trained: str | None, pages_only: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if trained is None:
            config = json.loads((folder / "config.json").read_text())
            write_checkpoint(Path(scratch), *for_transformers(config, load_file(folder / "model.safetensors")))
        dtype = torch.float32 if pages_only else torch.bfloat16
        model = AutoModelForCausalLM.from_pretrained(trained or scratch, dtype=dtype)
        if pages_only:
            transformers.AttentionInterface.register("bf16_pages", attend_to_bf16)
            model.set_attn_implementation("bf16_pages")
        runs = [step_errors(model, case) for case in json.loads((folder / "expected.json").read_text())["cases"]]
    median, steps = max(run.median() for run in runs), torch.cat(runs)
    tail = steps.quantile(0.9, interpolation="higher")
    print(f"{folder.name}: median {median:.3f}, 90th percentile {tail:.3f}, worst {steps.max():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", type=Path, nargs="+", help="folders of checkpoints that are not quantised")
    parser.add_argument("--model", help="the weights of a folder that has only expected.json, by their name on the hub")
    parser.add_argument("--pages-only", action="store_true", help="round only the keys and values, of a GQA model")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for folder in args.checkpoints:
        report(folder, args.model, args.pages_only)


if __name__ == "__main__":
    main()
