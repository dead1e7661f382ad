"""The configs and random tensors of make_hybrids.py, under each family's published names."""

import torch
from families import Pick
from random_checkpoint import SPECIALS, VOCAB_SIZE, Json
from torch import Tensor

ROUTER_GAIN = 2.5  # so that an expert which rounding flips weighs little
CLASSES = {
    "mistral": "MistralForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
}


def qwen_fields(family: str, pick: Pick) -> Json:
    fields: Json = dict(
        rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25),
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_conv_kernel_dim=4,
        linear_key_head_dim=pick(16, 32),
        linear_value_head_dim=pick(32, 16),
        linear_num_key_heads=2,
        linear_num_value_heads=pick(4, 6),
        mtp_num_hidden_layers=1,
    )
    if family != "qwen3_5_text":
        shared = 32 if family == "qwen3_next" else pick(48, 64)  # one expert's width, and no whole number of them
        fields.update(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32, norm_topk_prob=True)
        fields.update(shared_expert_intermediate_size=shared)
    return fields


def hybrid_config(family: str, pick: Pick) -> Json:
    """`pick` returns its first argument unless sizes vary."""
    config: Json = dict(
        architectures=[CLASSES[family]],
        model_type=family,
        vocab_size=VOCAB_SIZE,
        hidden_size=pick(64, 96),
        intermediate_size=pick(32, 64),
        num_hidden_layers=3,
        num_attention_heads=pick(4, 6),
        num_key_value_heads=2,
        head_dim=64,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        max_position_embeddings=8192,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=0,
    )
    yarn = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=512, beta_fast=32.0, beta_slow=1.0)
    window = pick(40, 128, 7)
    # The limits are low enough for these small activations to reach them.
    match family:
        case "mistral":
            return config | dict(rope_theta=10000.0, sliding_window=window)
        case "gpt_oss":
            return config | dict(
                rope_theta=150000,
                rope_scaling=yarn | dict(truncate=False),
                attention_bias=True,
                sliding_window=window,
                layer_types=["sliding_attention", "full_attention", "sliding_attention"],
                num_local_experts=8,
                num_experts_per_tok=3,
                swiglu_limit=1.5,
            )
        case "deepseek_v4":
            del config["intermediate_size"]
            return config | dict(
                rope_theta=10000,
                compress_rope_theta=160000,
                rope_scaling=yarn,
                qk_rope_head_dim=16,
                sliding_window=window,
                compress_ratios=[0, 4, 128],
                num_key_value_heads=1,
                q_lora_rank=32,
                o_groups=2,
                o_lora_rank=pick(16, 32),
                index_head_dim=32,
                index_n_heads=24,  # with few, ReLU would make many scores exactly 0
                index_topk=pick(24, 12),
                hc_mult=4,
                hc_eps=1e-6,
                hc_sinkhorn_iters=20,
                n_routed_experts=8,
                n_shared_experts=1,
                num_experts_per_tok=3,
                moe_intermediate_size=32,
                num_hash_layers=1,
                scoring_func="sqrtsoftplus",
                routed_scaling_factor=1.5,
                swiglu_limit=1.5,
                num_nextn_predict_layers=1,
            )
    return config | qwen_fields(family, pick)


def widen_hybrid(config: Json) -> None:
    """The heads of a published model of the family, which decide the kernels and their tiles. The rest stays small."""
    config.update(hidden_size=256)
    match config["model_type"]:
        case "mistral":
            config.update(num_attention_heads=32, num_key_value_heads=8, head_dim=128, sliding_window=500)
        case "gpt_oss":  # as published, no size is a multiple of 128
            config.update(num_attention_heads=64, num_key_value_heads=8, sliding_window=128)
            config.update(hidden_size=320, intermediate_size=320, num_local_experts=32, num_experts_per_tok=4)
            config.update(swiglu_limit=7.0)  # transformers 5.17 heeds no other
        case "deepseek_v4":
            config.update(num_attention_heads=64, head_dim=512, qk_rope_head_dim=64, sliding_window=128)
            config.update(q_lora_rank=128, o_groups=8, o_lora_rank=64, index_n_heads=64, index_head_dim=128)
            config.update(moe_intermediate_size=128, n_routed_experts=16, num_experts_per_tok=6)
            config.update(index_topk=max(config["index_topk"], 192))
        case family:
            heads, kv_heads, delta_heads = (24, 4, 48) if family == "qwen3_5_text" else (16, 2, 32)
            config.update(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=256, intermediate_size=384)
            config.update(linear_num_key_heads=16, linear_num_value_heads=delta_heads)
            config.update(linear_key_head_dim=128, linear_value_head_dim=128)
            if "num_experts" in config:
                config.update(num_experts=20, num_experts_per_tok=8)
                config.update(moe_intermediate_size=128, shared_expert_intermediate_size=128)


class RandomTensors:
    """Scaled so that every branch moves the output."""

    def __init__(self, config: Json) -> None:
        self.config, self.hidden = config, config["hidden_size"]
        self.tensors: dict[str, Tensor] = {}

    def add(self, name: str, value: Tensor) -> None:
        self.tensors[name] = value.bfloat16()

    def noise(self, name: str, *shape: int, deviation: float = 0.3) -> None:
        self.add(name, deviation * torch.randn(shape))

    def linear(self, name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        self.noise(name + ".weight", rows, columns, deviation=gain / columns**0.5)

    def norm(self, name: str, size: int, gain: float = 1.0) -> None:
        adds_one = "linear_conv_kernel_dim" in self.config and "linear_attn" not in name
        self.add(name + ".weight", gain * (0.5 + torch.rand(size)) - float(adds_one))

    def mlp(self, name: str, size: int, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> None:
        self.linear(f"{name}.{parts[0]}", size, self.hidden)
        self.linear(f"{name}.{parts[1]}", size, self.hidden)
        self.linear(f"{name}.{parts[2]}", self.hidden, size)

    def attention(self, name: str) -> None:
        heads, kv_heads, size = (self.config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        gated = self.config["model_type"].startswith("qwen")
        rows = dict(q=heads * size * (1 + gated), k=kv_heads * size, v=kv_heads * size, o=self.hidden)
        gain = 1.0 if "rope_scaling" in self.config else 1.2  # YaRN has one of its own
        for part, count in rows.items():
            self.linear(f"{name}.{part}_proj", count, heads * size if part == "o" else self.hidden, gain)
            if self.config.get("attention_bias"):
                self.noise(f"{name}.{part}_proj.bias", count)
        if gated:
            self.norm(name + ".q_norm", size, 1.8)
            self.norm(name + ".k_norm", size)
        if self.config["model_type"] == "gpt_oss":
            self.add(name + ".sinks", 3 + torch.randn(heads))

    def delta(self, name: str) -> None:
        heads, size = self.config["linear_num_value_heads"], self.config["linear_value_head_dim"]
        channels = 2 * self.config["linear_num_key_heads"] * self.config["linear_key_head_dim"] + heads * size
        inputs = dict(qkv=channels, z=heads * size, b=heads, a=heads)
        if self.config["model_type"] == "qwen3_next":
            inputs = dict(qkvz=channels + heads * size, ba=2 * heads)
        for part, rows in inputs.items():
            self.linear(f"{name}.in_proj_{part}", rows, self.hidden)
        self.noise(name + ".conv1d.weight", channels, 1, self.config["linear_conv_kernel_dim"], deviation=0.5)
        self.add(name + ".A_log", torch.linspace(-6, 0, heads))  # some heads remember hundreds of tokens
        self.noise(name + ".dt_bias", heads)
        self.norm(name + ".norm", size)
        self.linear(name + ".out_proj", self.hidden, heads * size)

    def feed_forward(self, name: str) -> None:
        config, hidden, width = self.config, self.hidden, self.config["intermediate_size"]
        if experts := config.get("num_local_experts"):
            self.linear(name + ".router", experts, hidden, ROUTER_GAIN)
            self.noise(name + ".router.bias", experts)
            for part, inputs, outputs in (("gate_up", hidden, 2 * width), ("down", width, hidden)):
                self.noise(f"{name}.experts.{part}_proj", experts, inputs, outputs, deviation=inputs**-0.5)
                self.noise(f"{name}.experts.{part}_proj_bias", experts, outputs)
        elif experts := config.get("num_experts"):
            self.linear(name + ".gate", experts, hidden, ROUTER_GAIN)
            for expert in range(experts):
                self.mlp(f"{name}.experts.{expert}", config["moe_intermediate_size"])
            self.mlp(name + ".shared_expert", config["shared_expert_intermediate_size"])
            self.linear(name + ".shared_expert_gate", 1, hidden)
        else:
            self.mlp(name, width)

    def layer(self, name: str, is_delta: bool) -> None:
        self.norm(name + ".input_layernorm", self.hidden)
        self.norm(name + ".post_attention_layernorm", self.hidden)
        if is_delta:
            self.delta(name + ".linear_attn")
        else:
            self.attention(name + ".self_attn")
        self.feed_forward(name + ".mlp")

    def streams(self, name: str) -> None:
        count = self.config["hc_mult"]
        logits, scales = (count, 1) if name.endswith("head") else (count * (2 + count), 3)
        self.noise(name + "_fn", logits, count * self.hidden, deviation=(count * self.hidden) ** -0.5)
        self.noise(name + "_base", logits)
        self.add(name + "_scale", 0.5 + torch.rand(scales))

    def compressor(self, name: str, ratio: int, size: int, gain: float) -> None:
        width = size * (2 if ratio == 4 else 1)
        self.linear(name + ".wkv", width, self.hidden)
        self.linear(name + ".wgate", width, self.hidden)
        self.noise(name + ".ape", ratio, width)
        self.norm(name + ".norm", size, gain)

    def v4_layer(self, name: str, ratio: int, by_token: bool) -> None:
        config, hidden = self.config, self.hidden
        heads, size, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
        for block in ("attn", "ffn"):
            self.streams(f"{name}.hc_{block}")
            self.norm(f"{name}.{block}_norm", hidden)
        self.linear(name + ".attn.wq_a", rank, hidden, 2.0)
        self.norm(name + ".attn.q_norm", rank)
        self.linear(name + ".attn.wq_b", heads * size, rank, 2.0)
        self.linear(name + ".attn.wkv", size, hidden, 2.0)
        self.norm(name + ".attn.kv_norm", size, 1.5)
        self.add(name + ".attn.attn_sink", 3 + torch.randn(heads))
        outputs = config["o_groups"] * config["o_lora_rank"]
        self.linear(name + ".attn.wo_a", outputs, heads * size // config["o_groups"])
        self.linear(name + ".attn.wo_b", hidden, outputs)
        if ratio:
            self.compressor(name + ".attn.compressor", ratio, size, 1.5)
        if ratio == 4:
            self.compressor(name + ".attn.indexer.compressor", ratio, config["index_head_dim"], 1.0)
            self.linear(name + ".attn.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
            self.linear(name + ".attn.indexer.weights_proj", config["index_n_heads"], hidden)
        experts = config["n_routed_experts"]
        self.linear(name + ".ffn.gate", experts, hidden)
        if by_token:
            orders = torch.rand(VOCAB_SIZE, experts).argsort()
            self.tensors[name + ".ffn.gate.tid2eid"] = orders[:, : config["num_experts_per_tok"]].contiguous()
        else:
            self.noise(name + ".ffn.gate.bias", experts)
        for mlp in (*(f"experts.{expert}" for expert in range(experts)), "shared_experts"):
            self.mlp(f"{name}.ffn.{mlp}", config["moe_intermediate_size"], ("w1", "w3", "w2"))


def hybrid_weights(config: Json) -> dict[str, Tensor]:
    random, hidden, is_v4 = RandomTensors(config), config["hidden_size"], "hc_mult" in config
    embedding, norm, head = ("embed", "norm", "head") if is_v4 else ("model.embed_tokens", "model.norm", "lm_head")
    random.linear(embedding, VOCAB_SIZE, hidden, hidden**0.5)
    random.norm(norm, hidden)
    random.linear(head, VOCAB_SIZE, hidden, 2.0)
    random.tensors[head + ".weight"][: len(SPECIALS)] = 0  # so that greedy decoding does not reach them
    if is_v4:
        for layer, ratio in enumerate(config["compress_ratios"]):
            random.v4_layer(f"layers.{layer}", ratio, layer < config["num_hash_layers"])
        random.v4_layer("mtp.0", 0, by_token=False)
        for name in ("hc_head", "mtp.0.hc_head"):
            random.streams(name)
        norms, inputs = ["0.enorm", "0.hnorm", "0.norm"], {"0.e_proj": hidden, "0.h_proj": hidden}
    else:
        kinds = config.get("layer_types", config["num_hidden_layers"] * [""])
        for layer, kind in enumerate(kinds):
            random.layer(f"model.layers.{layer}", kind == "linear_attention")
        if "mtp_num_hidden_layers" not in config:
            return random.tensors
        random.layer("mtp.layers.0", is_delta=False)
        norms, inputs = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], {"fc": 2 * hidden}
    for name in norms:
        random.norm("mtp." + name, hidden)
    for name, columns in inputs.items():
        random.linear("mtp." + name, hidden, columns)
    return random.tensors
