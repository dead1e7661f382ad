"""Reshapes a random indexer, whose selection any rounding changes, into one that can be compared below float32."""

import torch
from random_checkpoint import Json, has_indexer
from torch import Tensor

VETOED_SHARE = 0.25  # of the vocabulary, for each indexer
VETO_GAIN = 24.0  # enough to put a vetoed key below every key that is worth attending to
MLP_GAIN = 0.35  # so that a shared layer's input is still near that of the layer which selected for it


def layer_weights(weights: dict[str, Tensor], layer: int) -> dict[str, Tensor]:
    """A dense layer's tensors, by the last part of their modules' names."""
    prefix = f"model.layers.{layer}."
    return {key.split(".")[-2]: value for key, value in weights.items() if prefix in key and key.endswith("weight")}


def align_indexer(config: Json, weights: dict[str, Tensor]) -> None:
    """Makes index scores follow the attention logits, as training does, so borderline keys weigh little."""
    nope, rope, index_heads = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["index_n_heads"]
    order = torch.arange(rope)
    if not config.get("indexer_rope_interleave"):  # adjacent rope pairs to half-split ones
        order = order.view(-1, 2).T.flatten()
    signs = torch.tensor([1, -1]).repeat(index_heads // 2)  # relu(a) - relu(-a) = a
    weights["model.embed_tokens.weight"][:, 0] = 3  # a constant channel, to fix the head weights' signs
    for layer in range(config["num_hidden_layers"]):
        w = layer_weights(weights, layer)
        w["o_proj"][0] = w["down_proj"][0] = 0
        w["o_proj"] *= 0.35
        queries = w["q_b_proj"].unflatten(0, (-1, nope + rope))
        queries[:, :nope] *= 0.5
        if not has_indexer(config, layer):  # it must care for the same keys as the layer before
            before = layer_weights(weights, layer - 1)
            for part in ("input_layernorm", "q_a_proj", "q_a_layernorm"):
                w[part][:] = before[part]
            queries[:, nope:] = before["q_b_proj"][nope : nope + rope]
            w["kv_a_proj_with_mqa"][-rope:] = before["kv_a_proj_with_mqa"][-rope:]
            continue
        queries[:, nope:] = query = 3 * queries[0, nope:]
        w["wq_b"].unflatten(0, (index_heads, -1))[:, :rope] += signs[:, None, None] * query[order]
        w["wk"][:rope] = 2 * w["kv_a_proj_with_mqa"][-rope:][order]
        w["k_norm"][:] = 0.8 + 0.2 * w["k_norm"]
        weights[f"model.layers.{layer}.self_attn.indexer.k_norm.bias"] *= 0.25
        w["weights_proj"][:, 0] = signs


def veto_tokens(config: Json, weights: dict[str, Tensor]) -> None:
    """Has each aligned indexer pass over some tokens, however much attention they would get.

    An indexer that only follows the logits drops keys that weigh nothing, so skipping it barely shows. These drop a
    share of the keys that matter, and by a margin that no rounding crosses. Channel 1 + i of the residual stream says
    whether layer i vetoes a token, and no layer writes to it.
    """
    layers, rope, index_heads = config["num_hidden_layers"], config["qk_rope_head_dim"], config["index_n_heads"]
    signs = torch.tensor([1, -1]).repeat(index_heads // 2)
    embeddings = weights["model.embed_tokens.weight"]
    embeddings[:, 1 : 1 + layers] = (torch.rand(len(embeddings), layers) < VETOED_SHARE).float()
    for layer in range(layers):
        w = layer_weights(weights, layer)
        w["o_proj"][: 1 + layers] = w["down_proj"][: 1 + layers] = 0
        w["down_proj"] *= MLP_GAIN
        w["input_layernorm"][: 1 + layers] = w["q_a_layernorm"][0] = 1
        w["q_a_proj"][0] = 0
        w["q_a_proj"][0, 0] = 1  # the query's latent gets a constant channel too
        if has_indexer(config, layer):  # the first value that rope leaves alone carries the veto
            w["wk"][rope] = 0
            w["wk"][rope, 1 + layer] = 8
            w["wq_b"].unflatten(0, (index_heads, -1))[:, rope, 0] = -VETO_GAIN * signs
