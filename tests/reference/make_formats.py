#!/usr/bin/env python3
"""Write a tiny checkpoint for each quantiser, with expected.json as described in make_reference.py.

Each quantiser's own library packs the weights and unpacks them again. transformers then runs the
unpacked weights in float32, with unquantised activations. Tested with autoawq 0.2.9, gptqmodel 7.7.0,
compressed-tensors 0.21.0 and nvidia-modelopt 0.49.0, of which a fixture needs only its own.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from make_reference import PROMPT_LENGTHS, load, make_case, seeded, set_up, write_expected
from random_checkpoint import SPECIALS, VOCAB_SIZE, Json, make_config, make_weights, write_checkpoint, write_json
from safetensors.torch import load_file
from torch import Tensor

Weights = dict[str, Tensor]
# From a module's name and weight, the tensors that store it and the float32 weight that those stand for.
Pack = Callable[[str, Tensor], tuple[Weights, Tensor]]


@dataclass
class Quantised:
    stored: Weights
    plain: Weights
    settings: Json
    # ModelOpt keeps its settings in a file of their own.
    settings_file: str | None = None


def projections(weights: Weights) -> list[str]:
    return [key.removesuffix(".weight") for key in weights if "proj" in key]


def make_uneven(weight: Tensor) -> Tensor:
    """Gives each 16 columns of a row a gain and an offset, so that a misplaced scale or zero point shows."""
    groups = weight.float().unflatten(1, (-1, 16))
    gain = (2 * torch.rand(*groups.shape[:2], 1)).exp2() * torch.rand(len(weight), 1, 1).exp2()
    uneven = (groups + 0.5 * groups.std() * torch.randn_like(gain)) * gain
    return (uneven * groups.std() / uneven.std()).flatten(1).bfloat16()


def pack_each(weights: Weights, pack: Pack, settings: Json) -> Quantised:
    stored, plain = dict(weights), dict(weights)
    for module in projections(weights):
        parts, unpacked = pack(module, stored.pop(module + ".weight").float())
        stored |= {f"{module}.{part}": value.contiguous() for part, value in parts.items()}
        plain[module + ".weight"] = unpacked.float().contiguous()
    return Quantised(stored, plain, settings)


def int4_groups(weight: Tensor, group: int) -> tuple[torch.nn.Linear, Tensor, Tensor]:
    """What AWQ and GPTQ pack: a layer whose weights lie on their grid, its scales and its zero points."""
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = ((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales).flatten(1)
    return linear, scales[..., 0], zeros[..., 0]


def awq(config: Json, weights: Weights) -> Quantised:
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(_: str, weight: Tensor) -> tuple[Weights, Tensor]:
        linear, scales, zeros = int4_groups(weight, 64)
        layer = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64).T

    return pack_each(weights, pack, dict(quant_method="awq", bits=4, group_size=64, version="gemm", zero_point=True))


def gptq(config: Json, weights: Weights) -> Quantised:
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings: Json = dict(bits=4, group_size=32, sym=False, desc_act=False)

    def pack(_: str, weight: Tensor) -> tuple[Weights, Tensor]:
        linear, scales, zeros = int4_groups(weight, 32)
        layer = TorchLinear(**settings, in_features=linear.in_features, out_features=linear.out_features)
        layer.pack_original(linear, scales, zeros, layer.g_idx)
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(**settings))
        return {part: getattr(layer, part) for part in ("qweight", "qzeros", "scales", "g_idx")}, linear.weight.data

    return pack_each(weights, pack, settings | dict(quant_method="gptq", checkpoint_format="gptq"))


def compressed_tensors(weights: Weights, groups: dict[str, tuple[str, Json]]) -> Quantised:
    """`groups` gives the format and the arguments of the modules that each expression matches."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from compressed_tensors.utils.match import match_name

    schemes = {
        f"group_{index}": QuantizationScheme(targets=[target], format=form, weights=args)
        for index, (target, (form, args)) in enumerate(groups.items())
    }

    def pack(module: str, weight: Tensor) -> tuple[Weights, Tensor]:
        (scheme,) = (scheme for scheme in schemes.values() if match_name(module, scheme.targets[0]))
        args, state = scheme.weights, dict(weight=weight)
        blocks = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        low, high = weight.flatten()[None].aminmax(dim=1) if args.strategy == "tensor" else blocks.aminmax(dim=2)
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        scale, zero_point = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        parts = compressor.compress(state | dict(weight_scale=scale, weight_zero_point=zero_point), scheme)
        if scheme.format != "nvfp4-pack-quantized":
            return parts, compressor.decompress(parts, scheme)["weight"]
        # It unpacks FP4 to bfloat16, which is exact only before the global scale.
        unscaled = compressor.decompress(parts | dict(weight_global_scale=torch.ones(1)), scheme)["weight"]
        return parts, unscaled.float() / parts["weight_global_scale"]

    recipe = QuantizationConfig(
        config_groups=schemes, format="mixed-precision", quantization_status="compressed", ignore=["lm_head"]
    )
    return pack_each(weights, pack, recipe.model_dump(mode="json"))


def compressed_4_bits(config: Json, weights: Weights) -> Quantised:
    fp4 = dict(num_bits=4, type="float")
    mxfp4 = fp4 | dict(strategy="group", group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8)
    nvfp4 = fp4 | dict(strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn)
    groups: dict[str, tuple[str, Json]] = {
        r"re:.*self_attn": ("pack-quantized", dict(num_bits=4, strategy="group", group_size=64, symmetric=False)),
        r"re:.*mlp\.\w+_proj": ("pack-quantized", dict(num_bits=4, strategy="channel")),
        r"re:.*\.experts": ("mxfp4-pack-quantized", mxfp4),
        r"re:.*shared_experts": ("nvfp4-pack-quantized", nvfp4),
    }
    return compressed_tensors(weights, groups)


def compressed_fp8(config: Json, weights: Weights) -> Quantised:
    groups: dict[str, tuple[str, Json]] = {
        r"re:.*self_attn": ("float-quantized", dict(num_bits=8, type="float", strategy="tensor")),
        r"re:.*mlp": ("float-quantized", dict(num_bits=8, type="float", strategy="channel")),
    }
    return compressed_tensors(weights, groups)


def static_fp8(config: Json, weights: Weights) -> Quantised:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = FineGrainedFP8Config(activation_scheme="static", weight_block_size=None)
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=settings))

    def pack(_: str, weight: Tensor) -> tuple[Weights, Tensor]:
        codes, scale = quantiser.convert({"a.weight": weight}).values()
        parts = dict(weight=codes, weight_scale_inv=scale.squeeze(), activation_scale=torch.tensor(8 / 448))
        return parts, codes.float() * scale

    return pack_each(weights, pack, settings.to_dict())


def fbgemm_fp8(config: Json, weights: Weights) -> Quantised:
    """Its quantiser runs only on a GPU, so this fills transformers' layer for it."""
    from transformers import FbgemmFp8Config
    from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear

    def pack(module: str, weight: Tensor) -> tuple[Weights, Tensor]:
        if "self_attn" in module:
            return dict(weight=weight.bfloat16()), weight
        layer = FbgemmFp8Linear(weight.shape[1], len(weight), bias=False)
        layer.weight_scale.copy_(weight.abs().amax(1, keepdim=True) / 448)
        layer.weight.copy_(weight / layer.weight_scale)
        return layer.state_dict(), layer.weight.float() * layer.weight_scale

    kept = [module for module in projections(weights) if "self_attn" in module]
    return pack_each(weights, pack, FbgemmFp8Config(modules_to_not_convert=kept).to_dict())


def model_opt(config: Json, weights: Weights, formats: dict[str, str]) -> Quantised:
    """Calibrates and exports the whole model. `formats` names the preset for the modules that each wildcard matches."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    rules: list[Json] = [dict(quantizer_name="*", enable=False)]
    for wildcard, preset in formats.items():
        for rule in getattr(mtq, preset)["quant_cfg"]:
            if rule.get("quantizer_name") in ("*weight_quantizer", "*input_quantizer"):
                rules.append(rule | dict(quantizer_name=wildcard + rule["quantizer_name"]))
    with tempfile.TemporaryDirectory() as scratch:
        source, exported = Path(scratch, "source"), Path(scratch, "exported")
        write_checkpoint(source, config, weights)
        prompts = torch.randint(len(SPECIALS), VOCAB_SIZE, (4, 64))
        model = mtq.quantize(load(source, weights)[0], dict(quant_cfg=rules, algorithm="max"), lambda it: it(prompts))
        export_hf_checkpoint(model, export_dir=exported)
        tensors = load_file(exported / "model.safetensors")
        settings = json.loads((exported / "hf_quant_config.json").read_text())

    def pack(module: str, weight: Tensor) -> tuple[Weights, Tensor]:
        parts = {key.removeprefix(module + "."): value for key, value in tensors.items() if module + "." in key}
        codes, scale = parts["weight"], parts.get("weight_scale")
        if scale is None:
            return dict(weight=codes.bfloat16()), weight
        if codes.dtype != torch.uint8:
            return parts, codes.float() * scale.reshape(-1, 1)
        kind, size = (NVFP4QTensor, 16) if "weight_scale_2" in parts else (MXFP4QTensor, 32)
        scales = dict(scale=scale, double_scale=parts.get("weight_scale_2"), block_sizes={-1: size})
        return parts, kind(weight.shape, torch.float32, codes).dequantize(torch.float32, **scales)

    quantised = pack_each(weights, pack, settings)
    quantised.settings_file = "hf_quant_config.json"
    return quantised


def model_opt_nvfp4(config: Json, weights: Weights) -> Quantised:
    return model_opt(config, weights, {"*mlp": "NVFP4_DEFAULT_CFG", "*o_proj": "NVFP4_DEFAULT_CFG"})


def model_opt_mixed(config: Json, weights: Weights) -> Quantised:
    formats = {
        "*0.self_attn": "FP8_DEFAULT_CFG",
        "*1.self_attn": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "*0.mlp": "MXFP4_DEFAULT_CFG",
        "*1.mlp": "NVFP4_DEFAULT_CFG",
    }
    return model_opt(config, weights, formats)


QUANTISERS: dict[str, Callable[[Json, Weights], Quantised]] = {
    "llama_awq": awq,
    "deepseek_v2_gptq": gptq,
    "deepseek_v2_compressed_4_bits": compressed_4_bits,
    "llama_compressed_fp8": compressed_fp8,
    "llama_static_fp8": static_fp8,
    "llama_fbgemm_fp8": fbgemm_fp8,
    "llama_modelopt_nvfp4": model_opt_nvfp4,
    "llama_modelopt_mixed_fp8": model_opt_mixed,
}


def plain_config(name: str, pick: Callable[..., Any]) -> Json:
    """The config of the unquantised model. Every width is whole groups of 64."""
    sizes = dict(num_hidden_layers=2, hidden_size=pick(128, 192), intermediate_size=pick(192, 128))
    if name.startswith("llama"):
        if name.endswith("fp8"):
            sizes["hidden_size"] = 64
        return make_config("llama", pick) | sizes | dict(num_attention_heads=4, num_key_value_heads=2)
    attention = dict(num_attention_heads=4, num_key_value_heads=4, kv_lora_rank=64, v_head_dim=16)
    experts = dict(n_routed_experts=8, moe_intermediate_size=32)
    return make_config("deepseek_v2_lite", pick) | sizes | attention | experts


def make_fixture(folder: Path, name: str, seed: int, vary: bool) -> None:
    rng, pick = seeded(name, seed, vary)
    config = plain_config(name, pick)
    weights = make_weights(config)
    weights |= {module + ".weight": make_uneven(weights[module + ".weight"]) for module in projections(weights)}
    quantised = QUANTISERS[name](config, weights)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch), config, quantised.plain)
        model, draft = load(Path(scratch), quantised.plain)
        cases = [make_case(model, draft, length, rng) for length in PROMPT_LENGTHS]
    if quantised.settings_file:
        write_checkpoint(folder, config, quantised.stored)
        write_json(folder / quantised.settings_file, quantised.settings)
    else:
        write_checkpoint(folder, config | dict(quantization_config=quantised.settings), quantised.stored)
    write_expected(folder, cases)


def main() -> None:
    args = set_up(__doc__, list(QUANTISERS)).parse_args()
    for name in [args.only] if args.only else QUANTISERS:
        make_fixture(args.out_dir / name, name, args.seed, args.vary)
        print("wrote", args.out_dir / name, flush=True)


if __name__ == "__main__":
    main()
