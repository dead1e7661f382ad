#!/usr/bin/env python3
"""Write checkpoints whose NextN layer drafts well, and only with its own cache of the prompt.

One main layer does most of the work and the NextN layer is a copy of it, fed mostly the token
embedding. Beside the fields described in make_reference.py, each case has:
  mtp_counts                      drafted and accepted, by the file's "mtp_counting_rule"
  mtp_counts_prompt_cache_zeroed  the same if the NextN cache's first len(prompt) rows read as zeros
"""

from pathlib import Path
from typing import Any

import torch
from families import family_config
from make_families import publish
from make_reference import PROMPT_LENGTHS, draft_logits, fits, make_case, seeded, set_up, write_expected
from random_checkpoint import Json, make_config, make_weights, mute_specials
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers import DynamicCache, PreTrainedModel

NAMES = ("deepseek_v3_mtp", "glm4_moe_mtp", "glm_moe_dsa_mtp")
RULE = (
    "Prefill emits tokens[0]. With tokens[i] the last token emitted and more to come, a step verifies the one draft "
    "mtp_steps[i].top_ids[0] (drafted += 1). If it equals tokens[i + 1], accepted += 1 and the step emits two "
    "tokens; otherwise one. Every case ends on an accepted draft, so drafted + accepted = len(tokens) - 1."
)
ATTENTION_GAIN = 1.5  # of the copied layer, so that its cache matters
MINOR_GAIN = 0.1  # of the layers that the NextN layer does not copy
STATE_GAIN = 0.12  # of the main model's state in eh_proj
MIN_DRAFT_MARGIN = 0.05
MIN_RATE, MAX_RATE = 0.4, 0.8


def copy_into_nextn(config: Json, weights: dict[str, Tensor]) -> None:
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    major, nextn = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    weights[major + "self_attn.o_proj.weight"] *= ATTENTION_GAIN
    for key, value in weights.items():
        if key.startswith(major):
            weights[key.replace(major, nextn)] = value.clone()
        elif not key.startswith(nextn) and key.endswith(("o_proj.weight", "down_proj.weight")):
            value *= MINOR_GAIN
        elif key.endswith("embed_tokens.weight"):  # so that enorm only applies its weight
            value[:] = rms_norm(value.float(), (hidden,))
    weights[nextn + "shared_head.norm.weight"] = weights["model.norm.weight"].clone()
    weights[nextn + "eh_proj.weight"][:, :hidden] = torch.diag(1 / weights[nextn + "enorm.weight"])
    weights[nextn + "eh_proj.weight"][:, hidden:] *= STATE_GAIN


class ZeroedCache(DynamicCache):
    def __init__(self, rows: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rows = rows

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        kept = (torch.arange(keys.shape[-2]) >= self.rows)[:, None]
        return super().update(keys * kept, values * kept, *args, **kwargs)


def verdicts(guesses: list[int], tokens: list[int]) -> dict[int, bool]:
    """For each i at which RULE drafts, whether the draft is accepted."""
    result, i = {}, 0
    while i < len(tokens) - 1:
        result[i] = guesses[i] == tokens[i + 1]
        i += 1 + result[i]
    return result


def count_drafts(model: PreTrainedModel, draft: PreTrainedModel, case: Json) -> bool:
    """Adds the counts to a case, and says whether it is a good one."""
    tokens, ids = case["tokens"], case["prompt"] + case["tokens"]
    intact = verdicts([step["top_ids"][0] for step in case["mtp_steps"]], tokens)
    if (
        min(step["margin"] for step in case["mtp_steps"]) < MIN_DRAFT_MARGIN
        or not MIN_RATE <= sum(intact.values()) / len(intact) <= MAX_RATE
        or len(tokens) - 2 in intact
    ):  # engines may or may not draft when one token is left
        return False
    hidden = model.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
    logits = draft_logits(draft, hidden, ids, ZeroedCache(len(case["prompt"]), config=draft.config))
    zeroed = verdicts(logits[-len(tokens) :].argmax(-1).tolist(), tokens)
    for field, result in (("mtp_counts", intact), ("mtp_counts_prompt_cache_zeroed", zeroed)):
        case[field] = dict(drafted=len(result), accepted=sum(result.values()))
    return len(case["prompt"]) == 1 or sum(zeroed.values()) <= sum(intact.values()) - 2


def make_fixture(folder: Path, name: str, seed: int, vary: bool) -> None:
    rng, pick = seeded(name, seed, vary)
    while True:
        config = make_config("deepseek_v3", pick) if name == "deepseek_v3_mtp" else family_config(name, pick)
        weights = make_weights(config)
        if fits(weights, vary):
            break
    copy_into_nextn(config, weights)
    mute_specials(weights)
    model, draft = publish(folder, config, weights)
    cases = [
        make_case(model, draft, length, rng, "index_topk" in config, lambda case: count_drafts(model, draft, case))
        for length in PROMPT_LENGTHS
    ]
    write_expected(folder, cases, mtp_counting_rule=RULE)


def main() -> None:
    args = set_up(__doc__, NAMES).parse_args()
    for name in [args.only] if args.only else NAMES:
        make_fixture(args.out_dir / name, name, args.seed, args.vary)
        print("wrote", args.out_dir / name, flush=True)


if __name__ == "__main__":
    main()
