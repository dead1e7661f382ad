#!/usr/bin/env python3
"""Write tiny random checkpoints in the hub layout, with the outputs transformers gives for them.

Each OUT_DIR/NAME holds a checkpoint and expected.json, whose "cases" have:
  prompt, tokens    token ids; `tokens` is the greedy continuation and never contains a special token
  text              `tokens` decoded (random bytes, so mostly invalid UTF-8 shown as U+FFFD)
  steps[i]          top_ids, top_logprobs and margin of the distribution that chose tokens[i]
  mtp_steps[i]      the same for the NextN layer's guess at the token after tokens[i]
  bf16_cache_drift  the largest change of those logprobs in `steps` when the KV cache is bfloat16

All arithmetic is float32. Prompts are redrawn until no expert or key selection is a near tie, so
no result depends on how top-k breaks ties. The indexer of deepseek_v32 is random, so any rounding
changes its selection and the output: compare it in float32 only. deepseek_v32_aligned is the one
for bfloat16 caches and FP8 index keys. Tested with transformers 5.27.1 and torch 2.13.

--wide gives the real attention geometry. Its prompts are not redrawn, so near ties remain and there
is no bf16_cache_drift: feed the expected tokens and test each case's median error.
"""

import argparse
import copy
import inspect
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from indexer import align_indexer
from random_checkpoint import (
    SPECIALS,
    VOCAB_SIZE,
    Json,
    make_config,
    make_weights,
    mute_specials,
    widen,
    write_checkpoint,
    write_json,
)
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel, PreTrainedTokenizerFast

NAMES = (
    "llama",
    "llama3",
    "deepseek_v2_lite",
    "deepseek_v2_grouped",
    "deepseek_v3",
    "moonlight",
    "deepseek_v32",
    "deepseek_v32_aligned",
    "glm4_moe_lite",
)
PROMPT_LENGTHS = (1, 5, 63, 64, 65, 200, 600)
NEW_TOKENS = 24
MIN_DISTINCT = 16  # different tokens in a continuation
MIN_MARGIN = 0.02  # between the two best logprobs
MIN_GAP = 3e-5  # between the last chosen and first rejected score, relative to the largest score
MAX_DRIFT = 0.03  # allowed bf16_cache_drift, unless a random indexer is dropping keys
MAX_BYTES = 3_000_000  # of tensors

WIDE_NAMES = ("deepseek_v2_lite", "deepseek_v3", "deepseek_v32", "deepseek_v32_aligned")
WIDE_PROMPT_LENGTHS = (5, 65, 300, 1100)
WIDE_NEW_TOKENS = 16

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is the café open? 你好"}]


def write_expected(folder: Path, cases: list[Json], **more: Any) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    write_json(
        folder / "expected.json",
        indent=None,
        value=dict(
            transformers=transformers.__version__,
            torch=torch.__version__,
            cases=[case | {"text": tokenizer.decode(case["tokens"])} for case in cases],
            chat=dict(messages=CHAT, text=chat, ids=tokenizer.encode(chat, add_special_tokens=False)),
            **more,
        ),
    )


class TieWatch(torch.overrides.TorchFunctionMode):
    """Collects the positions at which any top-k inside a forward pass is a near tie."""

    def __init__(self) -> None:
        super().__init__()
        self.positions: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Json | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk):
            scores, k = args[0].squeeze(0), result[0].shape[-1]
            scores = scores if scores.dim() > 1 else scores[None]
            if scores.dim() == 2 and scores.shape[-1] > k:  # 3-D is a sum of the best two: no jump
                ranked = scores.sort(descending=True).values
                size = scores.nan_to_num(neginf=0.0).abs().amax(-1)
                self.positions.update((ranked[:, k - 1] - ranked[:, k] <= MIN_GAP * size).nonzero()[:, 0].tolist())
        return result


class Bf16Cache(DynamicCache):
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(keys.bfloat16().float(), values.bfloat16().float(), *args, **kwargs)


def load(folder: Path, weights: dict[str, Tensor]) -> tuple[PreTrainedModel, PreTrainedModel | None]:
    """The model as transformers reads it from disk, and its NextN block as a one-layer model."""
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    prefix = f"model.layers.{model.config.num_hidden_layers}."
    assert not info["missing_keys"] and all(key.startswith(prefix) for key in info["unexpected_keys"]), info
    if prefix + "eh_proj.weight" not in weights:
        return model, None
    config = copy.deepcopy(model.config)
    config.update(dict(num_hidden_layers=1, first_k_dense_replace=0, mlp_layer_types=["sparse"]))
    if getattr(config, "indexer_types", None):
        config.indexer_types = ["full"]
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    state = {key.replace(prefix, "model.layers.0."): value for key, value in weights.items() if prefix in key}
    state["model.embed_tokens.weight"] = weights[prefix + "embed_tokens.weight"]
    state["model.norm.weight"] = weights[prefix + "shared_head.norm.weight"]
    state["lm_head.weight"] = weights[prefix + "shared_head.head.weight"]
    draft, info = type(model).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not info["missing_keys"], info
    draft.glue = {part: weights[f"{prefix}{part}.weight"].float() for part in ("enorm", "hnorm", "eh_proj")}
    return model, draft


def run_logits(model: PreTrainedModel, cache: DynamicCache | None, **inputs: Tensor) -> Tensor:
    """A forward pass with this cache, whose argument has two names across transformers 5."""
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(**inputs, **{argument: cache}, use_cache=cache is not None).logits[0]


def draft_logits(draft: PreTrainedModel, hidden: Tensor, ids: list[int], cache: DynamicCache | None = None) -> Tensor:
    """The NextN layer's logits. Slot i joins ids[i + 1] with the final-normed state of position i."""
    size, eps = hidden.shape[-1:], draft.config.rms_norm_eps
    embedded = rms_norm(draft.model.embed_tokens(torch.tensor([ids[1:]])), size, draft.glue["enorm"], eps)
    joined = torch.cat([embedded, rms_norm(hidden, size, draft.glue["hnorm"], eps)], -1)
    return run_logits(draft, cache, inputs_embeds=joined @ draft.glue["eh_proj"].T)


def score(model: PreTrainedModel, draft: PreTrainedModel | None, ids: list[int]) -> tuple[Json, set[int]]:
    """Logprobs of the model and its NextN layer over ids[:-1], and the positions with near ties."""
    with TieWatch() as watch:
        run = model(torch.tensor([ids[:-1]]), use_cache=False, output_hidden_states=True)
        logits = {"steps": run.logits[0]}
        if draft is not None:
            logits["mtp_steps"] = draft_logits(draft, run.hidden_states[-1], ids)
    return {key: value.log_softmax(-1) for key, value in logits.items()}, watch.positions


def describe(logprobs: Tensor) -> list[Json]:
    values, ids = logprobs.topk(5)
    return [
        dict(top_ids=i, top_logprobs=[round(x, 6) for x in v], margin=round(v[0] - v[1], 6))
        for i, v in zip(ids.tolist(), values.tolist(), strict=True)
    ]


def make_case(
    model: PreTrainedModel,
    draft: PreTrainedModel | None,
    length: int,
    rng: random.Random,
    may_drift: bool = False,
    wanted: Callable[[Json], bool] = lambda case: True,
) -> Json:
    prompt: list[int] = []
    keep = 0
    for attempt in range(1, 2000):
        keep = keep if attempt % 100 else 0  # the kept prefix may itself be the obstacle
        prompt[keep:] = [rng.randrange(len(SPECIALS), VOCAB_SIZE) for _ in range(length - keep)]
        if length > 1 and (ties := score(model, draft, prompt)[1]):
            keep = min(ties)
            continue
        keep = max(length - 4, 0)
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
        tokens = ids[length:]
        if min(tokens) < len(SPECIALS) or len(set(tokens)) < MIN_DISTINCT:
            continue
        logprobs, ties = score(model, draft, ids)
        best, best_ids = logprobs["steps"][-NEW_TOKENS:].topk(5)
        if ties or (best[:, 0] - best[:, 1]).min() < MIN_MARGIN:
            continue
        assert best_ids[:, 0].tolist() == tokens, "cached and uncached passes disagree"
        rounded = run_logits(model, Bf16Cache(config=model.config), input_ids=torch.tensor([ids[:-1]]))
        rounded = rounded[-NEW_TOKENS:].log_softmax(-1)
        drift = (rounded.gather(1, best_ids) - best).abs().max().item()
        if may_drift or (drift < MAX_DRIFT and rounded.argmax(-1).tolist() == tokens):
            steps = {key: describe(value[-NEW_TOKENS:]) for key, value in logprobs.items()}
            if wanted(case := dict(prompt=prompt, tokens=tokens, bf16_cache_drift=round(drift, 4), **steps)):
                return case
    raise RuntimeError(f"no usable prompt of {length} tokens; try another seed")


def make_wide_case(model: PreTrainedModel, draft: PreTrainedModel | None, length: int, rng: random.Random) -> Json:
    """One greedy run, taken as it comes."""
    prompt = [rng.randrange(len(SPECIALS), VOCAB_SIZE) for _ in range(length)]
    run = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=WIDE_NEW_TOKENS,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        output_hidden_states=True,
    )
    ids = run.sequences[0].tolist()
    assert min(ids) >= len(SPECIALS), "a special token was generated; try another seed"
    case = dict(prompt=prompt, tokens=ids[length:], steps=describe(torch.cat(run.logits).log_softmax(-1)))
    if draft is not None:
        hidden = torch.cat([states[-1] for states in run.hidden_states], 1)
        case["mtp_steps"] = describe(draft_logits(draft, hidden, ids)[-WIDE_NEW_TOKENS:].log_softmax(-1))
    return case


def seeded(name: str, seed: int, vary: bool) -> tuple[random.Random, Callable[..., Any]]:
    """Seeds torch for one fixture, and returns its generator and the `pick` for make_config."""
    rng = random.Random(f"{seed}/{name}")
    torch.manual_seed(rng.getrandbits(63))
    return rng, lambda *options: rng.choice(options) if vary else options[0]


def fits(weights: dict[str, Tensor], vary: bool, limit: int = MAX_BYTES) -> bool:
    small = sum(tensor.nbytes for tensor in weights.values()) < limit
    assert small or vary, "the default sizes are too large"
    return small


def make_fixture(folder: Path, name: str, seed: int, vary: bool, wide: bool) -> None:
    rng, pick = seeded(name, seed, vary)
    while True:
        config = make_config(name, pick)
        if wide:
            widen(config)
        weights = make_weights(config)
        if wide or fits(weights, vary):
            break
    if name == "deepseek_v32_aligned":
        align_indexer(config, weights)
    if wide:
        mute_specials(weights)
    write_checkpoint(folder, config, weights)
    model, draft = load(folder, weights)
    if wide:
        write_expected(folder, [make_wide_case(model, draft, length, rng) for length in WIDE_PROMPT_LENGTHS], wide=True)
    else:
        stable = config["index_topk"] if name == "deepseek_v32" else 1 << 30
        write_expected(folder, [make_case(model, draft, n, rng, n + NEW_TOKENS > stable) for n in PROMPT_LENGTHS])


def set_up(description: str, names: Sequence[str]) -> argparse.ArgumentParser:
    """Configures the libraries, and returns a parser of the options that all generators share."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--only", choices=names)
    parser.add_argument("--vary", action="store_true", help="draw sizes and config spelling at random")
    return parser


def main() -> None:
    parser = set_up(__doc__, NAMES)
    parser.add_argument("--wide", action="store_true", help="real attention geometry, for " + ", ".join(WIDE_NAMES))
    args = parser.parse_args()
    names = WIDE_NAMES if args.wide else NAMES
    if args.only not in (None, *names):
        parser.error(f"{args.only} has no wide form")
    for name in [args.only] if args.only else names:
        make_fixture(args.out_dir / name, name, args.seed, args.vary, args.wide)
        print("wrote", args.out_dir / name, flush=True)


if __name__ == "__main__":
    main()
