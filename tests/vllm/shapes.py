"""Random checkpoints in the shapes of published models, which Baton and vLLM both load.

A server's own dummy weights might send every token to the same few experts. With these, tokens spread as real ones do.
"""

import json
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

Json = dict[str, Any]
Weights = dict[str, Tensor]

FP8_BLOCK = 128
WRITERS = 8
COPY_BYTES = 64 << 20
DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.float8_e4m3fn: "F8_E4M3"}


def matrix(name: str, rows: int, columns: int, gain: float = 1.0) -> Weights:
    return {f"{name}.weight": (torch.randn(rows, columns) * (gain / columns**0.5)).bfloat16()}


def fp8_matrices(names: list[str], rows: int, columns: int, gain: float = 1.0) -> Weights:
    codes = (torch.randn(len(names), rows, columns) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.75 + torch.rand(len(names), rows // FP8_BLOCK, columns // FP8_BLOCK) / 2) * (gain / columns**0.5 / 64)
    weights = {f"{name}.weight": own for name, own in zip(names, codes, strict=True)}
    return weights | {f"{name}.weight_scale_inv": own for name, own in zip(names, scales, strict=True)}


def norm(name: str, size: int, mean: float = 1.0) -> Weights:
    return {f"{name}.weight": (mean - 0.5 + torch.rand(size)).bfloat16()}


def mlp(name: str, hidden: int, size: int, gain: float) -> Weights:
    weights = matrix(f"{name}.gate_proj", size, hidden) | matrix(f"{name}.up_proj", size, hidden)
    return weights | matrix(f"{name}.down_proj", hidden, size, gain)


def deepseek_layer(config: Json, index: int) -> Weights:
    """Attention is sharp enough to matter at 30,000 tokens, and weak enough to leave tokens their own experts."""
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    weights = norm("input_layernorm", hidden) | norm("post_attention_layernorm", hidden)
    weights |= matrix("self_attn.q_proj", heads * (nope + rope), hidden, 1.4)
    weights |= matrix("self_attn.kv_a_proj_with_mqa", rank + rope, hidden) | norm("self_attn.kv_a_layernorm", rank)
    weights |= matrix("self_attn.kv_b_proj", heads * (nope + value), rank)
    weights |= matrix("self_attn.o_proj", hidden, heads * value, 0.5)
    if index < config["first_k_dense_replace"]:
        return weights | mlp("mlp", hidden, config["intermediate_size"], 0.5)
    size = config["moe_intermediate_size"]
    weights |= matrix("mlp.gate", config["n_routed_experts"], hidden)
    weights |= mlp("mlp.shared_experts", hidden, size * config["n_shared_experts"], 0.4)
    for expert in range(config["n_routed_experts"]):
        weights |= mlp(f"mlp.experts.{expert}", hidden, size, 1.0)
    return weights


def llama_layer(config: Json, _index: int) -> Weights:
    hidden = config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    weights = norm("input_layernorm", hidden) | norm("post_attention_layernorm", hidden)
    weights |= matrix("self_attn.q_proj", hidden, hidden, 1.4) | matrix("self_attn.o_proj", hidden, hidden, 0.5)
    weights |= matrix("self_attn.k_proj", keys, hidden) | matrix("self_attn.v_proj", keys, hidden)
    return weights | mlp("mlp", hidden, config["intermediate_size"], 0.5)


def qwen_attention(config: Json) -> Weights:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    weights = norm("self_attn.q_norm", size, 0) | norm("self_attn.k_norm", size, 0)
    weights |= fp8_matrices(["self_attn.q_proj"], 2 * queries, hidden)
    weights |= fp8_matrices(["self_attn.k_proj", "self_attn.v_proj"], keys, hidden)
    return weights | fp8_matrices(["self_attn.o_proj"], hidden, queries, 0.5)


def qwen_delta(config: Json) -> Weights:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    weights = {
        "linear_attn.conv1d.weight": (torch.randn(channels, 1, config["linear_conv_kernel_dim"]) / 2).bfloat16(),
        "linear_attn.A_log": torch.rand(heads).bfloat16(),
        "linear_attn.dt_bias": (-4 * torch.rand(heads)).bfloat16(),
    }
    weights |= matrix("linear_attn.in_proj_a", heads, hidden) | matrix("linear_attn.in_proj_b", heads, hidden)
    weights |= fp8_matrices(["linear_attn.in_proj_qkv"], channels, hidden) | norm("linear_attn.norm", size)
    weights |= fp8_matrices(["linear_attn.in_proj_z"], heads * size, hidden)
    return weights | fp8_matrices(["linear_attn.out_proj"], hidden, heads * size, 0.3)


def qwen_layer(config: Json, index: int) -> Weights:
    """Its norms' weights are added to 1. The shared expert is as wide as the others."""
    hidden, size, count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    weights = qwen_attention(config) if config["layer_types"][index] == "full_attention" else qwen_delta(config)
    weights |= norm("input_layernorm", hidden, 0) | norm("post_attention_layernorm", hidden, 0)
    weights |= matrix("mlp.gate", count, hidden) | matrix("mlp.shared_expert_gate", 1, hidden)
    experts = ["mlp.shared_expert", *(f"mlp.experts.{expert}" for expert in range(count))]
    weights |= fp8_matrices([f"{name}.{part}" for name in experts for part in ("gate_proj", "up_proj")], size, hidden)
    return weights | fp8_matrices([f"{name}.down_proj" for name in experts], hidden, size, 0.8)


@dataclass(frozen=True)
class Shape:
    config: Json
    layer: Callable[[Json, int], Weights]
    body: str = "model"
    norm_mean: float = 1.0

    @property
    def text(self) -> Json:
        return dict(self.config.get("text_config", self.config))


def v2_lite() -> Shape:
    config = Path(__file__).resolve().parents[1] / "reference/v2-lite/config.json"
    return Shape(json.loads(config.read_text()), deepseek_layer)


def llama_8b() -> Shape:
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config: Json = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"}
    config |= {"vocab_size": 128256, "eos_token_id": 128001, "tie_word_embeddings": False, "rms_norm_eps": 1e-5}
    config |= {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "hidden_act": "silu"}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    config |= {"rope_theta": 500000.0, "rope_scaling": rope | {"original_max_position_embeddings": 8192}}
    return Shape(config, llama_layer)


def qwen_35b_fp8(layers: int = 40) -> Shape:
    rope: Json = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    kinds = ["full_attention" if index % 4 == 3 else "linear_attention" for index in range(layers)]
    text: Json = {"model_type": "qwen3_5_moe_text", "dtype": "bfloat16", "vocab_size": 248320, "eos_token_id": 248044}
    text |= {"num_hidden_layers": layers, "layer_types": kinds, "hidden_size": 2048, "hidden_act": "silu"}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attn_output_gate": True}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"}
    text |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    text |= {"shared_expert_intermediate_size": 512, "rms_norm_eps": 1e-6}
    text |= {"max_position_embeddings": 262144, "rope_parameters": rope}
    body = "model.language_model"
    plain = [f"linear_attn.{part}" for part in ("conv1d", "in_proj_a", "in_proj_b")]
    plain += ["mlp.gate", "mlp.shared_expert_gate"]
    kept = ["lm_head", *(f"{body}.layers.{index}.{part}" for index in range(layers) for part in plain)]
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK] * 2}
    config: Json = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    config |= {"tie_word_embeddings": False, "text_config": text}
    config |= {"quantization_config": fp8 | {"modules_to_not_convert": kept}}
    return Shape(config, qwen_layer, body, norm_mean=0)


SHAPES: dict[str, Callable[[], Shape]] = {"qwen3.5-35b-fp8": qwen_35b_fp8, "llama-3.1-8b": llama_8b, "v2-lite": v2_lite}


def write_description(shape: Shape, folder: Path) -> None:
    """Writes the config, and a byte-level BPE tokenizer whose merges make random words."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shape.config))
    draw, letters, text = random.Random(0), "abcdefghijklmnopqrstuvwxyz", shape.text
    vocab = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    stems, merges = ["Ġ", *letters], []
    while len(vocab) < text["vocab_size"]:
        stem, letter = draw.choice(stems), draw.choice(letters)
        if len(vocab) == text["eos_token_id"]:
            vocab["<eos>"] = len(vocab)
        elif len(stem) < 8 and stem + letter not in vocab:
            vocab[stem + letter] = len(vocab)
            stems.append(stem + letter)
            merges.append((stem, letter))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_shard(path: Path, weights: Weights) -> None:
    """Writes safetensors through one pinned buffer. The library would first copy each tensor to new host memory."""
    tensors, header, end = sorted(weights.items(), key=lambda item: -item[1].element_size()), {}, 0
    for name, tensor in tensors:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = torch.cat([tensor.reshape(-1).view(torch.uint8) for _, tensor in tensors])
    buffer = torch.empty(COPY_BYTES, dtype=torch.uint8, device="cpu", pin_memory=data.is_cuda)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for piece in data.split(COPY_BYTES):
            file.write(buffer[: len(piece)].copy_(piece).numpy())


def write_weights(shape: Shape, folder: Path) -> None:
    """Writes a shard for each layer and one for the rest. The index comes last, so it shows that all are whole."""
    text, shards = shape.text, dict[str, str]()
    vocab, hidden = text["vocab_size"], text["hidden_size"]
    torch.manual_seed(0)
    with ThreadPoolExecutor(WRITERS) as writers, torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights = matrix(f"{shape.body}.embed_tokens", vocab, hidden, hidden**0.5) | matrix("lm_head", vocab, hidden, 2)
        weights |= norm(f"{shape.body}.norm", hidden, shape.norm_mean)
        shards |= dict.fromkeys(weights, "model-ends.safetensors")
        writes = [writers.submit(write_shard, folder / "model-ends.safetensors", weights)]
        for index in range(text["num_hidden_layers"]):
            weights = {f"{shape.body}.layers.{index}.{name}": own for name, own in shape.layer(text, index).items()}
            file = f"model-{index:02}.safetensors"
            shards |= dict.fromkeys(weights, file)
            writes.append(writers.submit(write_shard, folder / file, weights))
            if len(writes) > WRITERS:
                writes.pop(0).result()
        for write in writes:
            write.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
