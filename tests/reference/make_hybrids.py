#!/usr/bin/env python3
"""Write tiny random checkpoints of the families that keep state beside their pages.

make_reference.py describes expected.json, which here has no bf16_cache_drift, and --wide. Those named for a format are
stored as their family is published, and transformers runs the values that their codes stand for. The indexer of
deepseek_v4 is random, so compare the small one in float32 only. The other two V4s read every compressed row.
Tested with transformers 5.27.1, and --wide with 5.17.0 too.
"""

import random
import re
import tempfile
from pathlib import Path

import torch
from hybrids import hybrid_config, hybrid_weights, widen_hybrid
from make_reference import (
    MIN_DISTINCT,
    MIN_MARGIN,
    NEW_TOKENS,
    PROMPT_LENGTHS,
    WIDE_NEW_TOKENS,
    WIDE_PROMPT_LENGTHS,
    TieWatch,
    describe,
    seeded,
    set_up,
    write_expected,
)
from random_checkpoint import SPECIALS, VOCAB_SIZE, Json, write_checkpoint
from torch import Tensor
from torch.nn.functional import max_pool2d, rms_norm
from transformers import AutoModelForCausalLM, PreTrainedModel

Weights = dict[str, Tensor]

FAMILIES = {
    "mistral_window": "mistral",
    "gpt_oss": "gpt_oss",
    "gpt_oss_mxfp4": "gpt_oss",
    "qwen3_next": "qwen3_next",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_5_moe_fp8": "qwen3_5_moe_text",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v4_all_rows": "deepseek_v4",
    "deepseek_v4_fp8": "deepseek_v4",
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
IN_FP8 = re.compile(r"(\.(gate|up|down|out|[qkvoeh])_proj|in_proj_(qkv|z)|attn\.wkv|\.w[qo]_[ab]|\.w[123])\.weight")


def mxfp4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes in groups of 16 bytes, each group's exponent, and the values that they stand for."""
    groups = weight.float().unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().exp2()
    sizes = ((groups.abs() / scales)[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).byte()
    values = (E2M1[sizes] * groups.sign() * scales).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, (scales[..., 0].log2() + 127).byte(), values


def fp8(weight: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, a scale for each block of 128 by 128, and the values that they stand for."""
    scales = max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[0] / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def quantise(config: Json, weights: Weights) -> tuple[Json, Weights]:
    """The settings and tensors to store. `weights` become the values that those stand for."""
    family, stored = config["model_type"], dict(weights)
    for key, weight in weights.items():
        module = key.removesuffix(".weight")
        if family == "gpt_oss":
            if re.search(r"experts\.\w+_proj$", key):
                del stored[key]
                stored[key + "_blocks"], stored[key + "_scales"], values = mxfp4(weight.mT.contiguous())
                weights[key] = values.mT.contiguous()
        elif ".ffn.experts." in key:
            codes, exponents, weights[key] = mxfp4(weight)
            stored[key] = codes.flatten(-2).view(torch.int8)
            stored[module + ".scale"] = exponents.view(torch.float8_e8m0fnu)
        elif IN_FP8.search(key) and family == "deepseek_v4":
            stored[key], scales, weights[key] = fp8(weight, power_of_two=True)
            stored[module + ".scale"] = scales.to(torch.float8_e8m0fnu)
        elif IN_FP8.search(key):
            stored[key], stored[module + ".weight_scale_inv"], weights[key] = fp8(weight, power_of_two=False)
    if family == "deepseek_v4":
        return dict(expert_dtype="fp4", quantization_config=FP8 | dict(scale_fmt="ue8m0")), stored
    return dict(quantization_config=dict(quant_method="mxfp4") if family == "gpt_oss" else FP8), stored


def as_published(config: Json, weights: Weights) -> tuple[Json, Weights]:
    """Qwen3.5's text model is published inside one that has a vision tower too."""
    if not config["model_type"].endswith("_text"):
        return config, weights
    outer: Json = dict(
        architectures=[config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        model_type=config["model_type"].removesuffix("_text"),
        text_config={key: value for key, value in config.items() if key != "architectures"},
        eos_token_id=config["eos_token_id"],
    )
    renamed = {re.sub(r"^model\.", "model.language_model.", key): value for key, value in weights.items()}
    return outer, renamed | {"model.visual.merger.norm.weight": torch.ones(8).bfloat16()}


def load(config: Json, weights: Weights) -> PreTrainedModel:
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch), config, {key: value for key, value in weights.items() if "mtp." not in key})
        eager = dict(attn_implementation="eager", experts_implementation="eager")
        model, info = AutoModelForCausalLM.from_pretrained(
            scratch, dtype=torch.float32, output_loading_info=True, **eager
        )
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    return model


class Reference:
    """transformers' model, and its MTP layer as a model of one layer whose input is replaced."""

    def __init__(self, config: Json, weights: Weights) -> None:
        self.model, self.draft, self.is_v4 = load(config, weights), None, "hc_mult" in config
        self.eps = config["rms_norm_eps"]
        prefix = "mtp.0." if self.is_v4 else "mtp."
        self.glue = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        if not self.glue:
            return
        own = {key: value for key, value in weights.items() if re.search(r"(embed|embed_tokens|head)\.weight", key)}
        for key, value in self.glue.items():
            if self.is_v4 and not re.match(r"[eh](norm|_proj)", key):
                own[key if re.match("norm|hc_head", key) else "layers.0." + key] = value
            elif re.match("layers|norm", key):
                own["model." + key] = value
        kind = dict(compress_ratios=[0], num_hash_layers=0) if self.is_v4 else dict(layer_types=["full_attention"])
        self.draft = load(config | kind | dict(num_hidden_layers=1), own)

    def normed(self, rows: Tensor, name: str) -> Tensor:
        return rms_norm(rows, rows.shape[-1:], self.glue[name + ".weight"].float() + float(not self.is_v4), self.eps)

    def draft_inputs(self, embedded: Tensor, states: Tensor) -> Tensor:
        if not self.is_v4:
            parts = [self.normed(embedded, "pre_fc_norm_embedding"), self.normed(states, "pre_fc_norm_hidden")]
            return torch.cat(parts, -1) @ self.glue["fc.weight"].float().T
        embedded = self.normed(embedded, "enorm") @ self.glue["e_proj.weight"].float().T
        return embedded[:, :, None] + self.normed(states, "hnorm") @ self.glue["h_proj.weight"].float().T

    def score(self, ids: list[int]) -> tuple[dict[str, Tensor], set[int]]:
        """The logprobs of both over ids[:-1], and the positions with near ties."""
        body, states = self.model.model, []
        # V4's draft layer reads the streams as the last layer left them, and Qwen's reads what the head does.
        last = body.layers[-1] if self.is_v4 else body.norm
        with TieWatch() as watch, last.register_forward_hook(lambda module, inputs, output: states.append(output)):
            logits = dict(steps=self.model(torch.tensor([ids[:-1]]), use_cache=False).logits[0])
            if self.draft is not None:
                following = torch.tensor([ids[1:]])
                inputs = self.draft_inputs(body.embed_tokens(following), states[0])
                with self.draft.model.layers[0].register_forward_pre_hook(lambda module, given: (inputs, *given[1:])):
                    logits["mtp_steps"] = self.draft(following, use_cache=False).logits[0]
        return {key: value.log_softmax(-1) for key, value in logits.items()}, watch.positions


def make_case(reference: Reference, length: int, rng: random.Random, wide: bool) -> Json:
    """A wide case is taken as it comes. Otherwise the prompt is redrawn from its first near tie on."""
    prompt: list[int] = []
    keep, count = 0, WIDE_NEW_TOKENS if wide else NEW_TOKENS
    for attempt in range(1, 1000):
        keep = keep if attempt % 50 else 0  # the kept prefix may itself be the obstacle
        prompt[keep:] = [rng.randrange(len(SPECIALS), VOCAB_SIZE) for _ in range(length - keep)]
        if not wide and length > 1 and (ties := reference.score(prompt)[1]):
            keep = min(ties)
            continue
        keep = max(length - 4, 0)
        ids = reference.model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0].tolist()
        tokens = ids[length:]
        if min(tokens) < len(SPECIALS) or (not wide and len(set(tokens)) < MIN_DISTINCT):
            continue
        logprobs, ties = reference.score(ids)
        steps = {key: describe(value[-count:]) for key, value in logprobs.items()}
        if wide or (not ties and min(step["margin"] for step in steps["steps"]) >= MIN_MARGIN):
            assert wide or [step["top_ids"][0] for step in steps["steps"]] == tokens, "the cache changed the result"
            return dict(prompt=prompt, tokens=tokens, **steps)
    raise RuntimeError(f"no usable prompt of {length} tokens; try another seed")


def make_fixture(folder: Path, name: str, seed: int, vary: bool, wide: bool) -> None:
    rng, pick = seeded(name, seed, vary)
    config = hybrid_config(FAMILIES[name], pick)
    if name.startswith("deepseek_v4_"):
        config.update(index_topk=512)
    if wide:
        widen_hybrid(config)
    weights = hybrid_weights(config)
    settings, stored = quantise(config, weights) if name.endswith(("_fp8", "_mxfp4")) else ({}, weights)
    published, stored = as_published(config, stored)
    write_checkpoint(folder, published | settings, stored)
    reference = Reference(config, weights)
    cases = [make_case(reference, length, rng, wide) for length in (WIDE_PROMPT_LENGTHS if wide else PROMPT_LENGTHS)]
    write_expected(folder, cases, **(dict(wide=True) if wide else {}))


def main() -> None:
    parser = set_up(__doc__, list(FAMILIES))
    parser.add_argument("--wide", action="store_true", help="real attention geometry")
    args = parser.parse_args()
    for name in [args.only] if args.only else FAMILIES:
        make_fixture(args.out_dir / name, name, args.seed, args.vary, args.wide)
        print("wrote", args.out_dir / name, flush=True)


if __name__ == "__main__":
    main()
