#!/usr/bin/env python3
"""Write pictures, a tiny random vision tower for the qwen3_5 checkpoints, and what transformers makes of them.

`qwen_tower` holds the files that turn either checkpoint of tests/reference/models into one that sees. `smolvlm`
records the trained model from the hub. `embeds` is a prompt's own embeddings, as torch.save writes them.
Tested with transformers 5.27.1 and Pillow.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from make_reference import describe, set_up
from PIL import Image, ImageDraw, ImageOps
from random_checkpoint import Json
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5VisionConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

MODELS = Path(__file__).parent / "models"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 8
MIN_MARGIN = 0.15
SAMPLED_LEVELS = 1500

MARKERS = {"<|vision_start|>": 285, "<|image_pad|>": 286, "<|vision_end|>": 287}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' }}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else '" + "".join(MARKERS) + "' }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# A head of 24 is, like the real 72, no whole number of a GPU's products.
TOWER: Json = dict(depth=2, hidden_size=48, num_heads=2, intermediate_size=40, patch_size=4, out_hidden_size=64)
TOWER.update(num_position_embeddings=36, spatial_merge_size=2, temporal_patch_size=2)
PROCESSOR: Json = dict(size=dict(shortest_edge=1024, longest_edge=12288), patch_size=4, merge_size=2)
PROCESSOR.update(temporal_patch_size=2, image_mean=[0.5, 0.4, 0.6], image_std=[0.5, 0.3, 0.4])
CHATS = [["scene.png"], ["palette.gif"], ["alpha.png", "grey.png", "lossless.webp"], ["tall.png", "scene.png"]]


def draw(width: int, height: int) -> Image.Image:
    """A red disc and a blue square on grass, under a sky."""
    picture = Image.linear_gradient("L").resize((width, height))
    picture = ImageOps.colorize(picture, "skyblue", "white")
    pen, side = ImageDraw.Draw(picture), min(width, height) // 2
    pen.rectangle((0, height * 3 // 4, width, height), "green")
    pen.ellipse((width // 8, height // 4, width // 8 + side, height // 4 + side), "red")
    pen.rectangle((width * 7 // 8 - side, height // 3, width * 7 // 8, height // 3 + side), "blue")
    return picture


def write_pictures(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draw(203, 141).save(folder / "scene.png")
    ImageOps.flip(draw(203, 141)).save(folder / "flipped.png")
    draw(640, 150).save(folder / "wide.png")
    draw(20, 28).convert("L").save(folder / "grey.png")
    draw(60, 84).convert("P").save(folder / "palette.gif")
    draw(70, 44).save(folder / "lossless.webp", lossless=True)
    draw(90, 64).save(folder / "lossy.webp")
    clear = draw(75, 50)
    clear.putalpha(Image.radial_gradient("L").resize(clear.size))
    clear.save(folder / "alpha.png")
    draw(36, 300).quantize(16).save(folder / "tall.png", transparency=0)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    draw(160, 120).transpose(Image.Transpose.ROTATE_90).save(folder / "turned.jpg", exif=exif, quality=92)
    draw(120, 90).save(folder / "progressive.jpg", progressive=True, subsampling=0)


def resize_across_first() -> None:
    """torch, on which transformers' default processors run, always resizes across and then down. Pillow 13 may go down
    first, which puts a dithered picture 15 levels away from torch's. In one order they are 1 level apart."""
    resize = Image.Image.resize

    def in_order(picture: Any, size: tuple[int, int], *args: Any, **kwargs: Any) -> Any:
        return resize(resize(picture, (size[0], picture.height), *args, **kwargs), size, *args, **kwargs)

    Image.Image.resize = in_order


def upright(path: Path) -> Any:
    return ImageOps.exif_transpose(Image.open(path))


def levels(processor: Any, pictures: Path) -> Json:
    """For each picture, the count of the processor's values, and evenly spaced ones as levels of 255."""
    found = {}
    for path in sorted(pictures.iterdir()):
        output = processor(images=[upright(path)], do_rescale=False, do_normalize=False, return_tensors="np")
        values = output["pixel_values"].flatten()
        stride = len(values) // SAMPLED_LEVELS | 1
        found[path.name] = dict(count=len(values), stride=stride, hex=values[::stride].astype(np.uint8).tobytes().hex())
    return found


def chat(names: list[str], text: str) -> list[Json]:
    """Text lies before, between and after the pictures, each of which is named by its file."""
    parts: list[Json] = [dict(type="text", text=text)]
    for name in names:
        parts += [dict(type="image", file=name), dict(type="text", text="and then")]
    return [dict(role="user", content=parts)]


def answer(model: Any, inputs: Json, count: int) -> Json:
    output = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    steps = describe(torch.cat(output.logits).log_softmax(-1))
    return dict(prompt=prompt, tokens=output.sequences[0, len(prompt) :].tolist(), steps=steps)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, separators=(",", ":")) + "\n")


def write_overlay(folder: Path) -> None:
    """The last three tokens of the vocabulary become the markers."""
    folder.mkdir(exist_ok=True)
    tokenizer = json.loads((MODELS / "qwen3_5/tokenizer.json").read_text())
    vocabulary = {text: token for text, token in tokenizer["model"]["vocab"].items() if token not in MARKERS.values()}
    merges = [pair for pair in tokenizer["model"]["merges"] if "".join(pair) in vocabulary]
    tokenizer["model"].update(vocab=vocabulary | MARKERS, merges=merges)
    tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | dict(content=k, id=v) for k, v in MARKERS.items()]
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "preprocessor_config.json", PROCESSOR)
    write_json(folder / "config.json", dict(vision_config=TOWER, image_token_id=MARKERS["<|image_pad|>"]))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tensors = {}
    for name, value in Qwen3_5VisionModel(Qwen3_5VisionConfig(**TOWER)).state_dict().items():
        deviation = 0.3 if value.ndim == 1 or "pos_embed" in name else 1.2 / value[0].numel() ** 0.5
        centre = float("norm" in name and name.endswith("weight"))
        tensors["model.visual." + name] = (centre + deviation * torch.randn(value.shape)).bfloat16()
    save_file(tensors, folder / "model.safetensors")


def assemble(base: Path, overlay: Path, folder: Path) -> None:
    """As the tests do: the overlay's config and tensors join the base's, and its other files replace those."""
    for source in (base, overlay):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((base / "config.json").read_text()) | json.loads((overlay / "config.json").read_text())
    write_json(folder / "config.json", config)
    tensors = load_file(base / "model.safetensors") | load_file(overlay / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")


def qwen_cases(folder: Path, pictures: Path, rng: random.Random) -> list[Json]:
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    model, info = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **eager
    )
    assert not info["missing_keys"], info
    tokenizer, cases = AutoTokenizer.from_pretrained(folder), []
    for names in CHATS:
        images = [upright(pictures / name) for name in names]
        seen = Qwen2VLImageProcessorPil(**PROCESSOR)(images=images, return_tensors="pt")
        for _ in range(500):
            messages = chat(names, "".join(rng.choices("etaoin shrdlu", k=rng.randrange(5, 110))))
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            first, *rest = text.split("<|image_pad|>")
            for grid, after in zip(seen["image_grid_thw"], rest, strict=True):
                first += "<|image_pad|>" * (int(grid.prod()) // 4) + after
            ids = tokenizer(first, add_special_tokens=False, return_tensors="pt")["input_ids"]
            kinds = (ids == MARKERS["<|image_pad|>"]).int()
            inputs = dict(seen, input_ids=ids, attention_mask=torch.ones_like(ids), mm_token_type_ids=kinds)
            case = answer(model, inputs, NEW_TOKENS)
            is_whole = len(case["tokens"]) == NEW_TOKENS and MARKERS["<|image_pad|>"] not in case["tokens"]
            if is_whole and min(step["margin"] for step in case["steps"]) >= MIN_MARGIN:
                cases.append(case | dict(messages=messages))
                break
        else:
            raise RuntimeError(f"no usable chat with {names}; try another seed")
    return cases


def make_qwen(out: Path, rng: random.Random) -> None:
    write_overlay(out / "qwen_tower")
    write_json(out / "qwen_levels.json", levels(Qwen2VLImageProcessorPil(**PROCESSOR), out / "pictures"))
    for name in ("qwen3_5", "qwen3_5_moe"):
        with tempfile.TemporaryDirectory() as scratch:
            assemble(MODELS / name, out / "qwen_tower", Path(scratch))
            write_json(out / f"{name}.json", qwen_cases(Path(scratch), out / "pictures", rng))


def make_smolvlm(out: Path) -> None:
    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    assert isinstance(processor.image_processor, Idefics3ImageProcessorPil)
    write_json(out / "smolvlm_levels.json", levels(processor.image_processor, out / "pictures"))
    parts = [dict(type="image", file="wide.png"), dict(type="text", text="Describe this picture.")]
    messages = [dict(role="user", content=parts)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[upright(out / "pictures/wide.png")], return_tensors="pt")
    case = answer(AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32), dict(inputs), 32)
    write_json(out / "smolvlm.json", [case | dict(messages=messages, text=processor.decode(case["tokens"]))])


def make_embeds(out: Path) -> None:
    """A view into a larger tensor, with its strides swapped, as well as a plain one."""
    cases = json.loads((MODELS / "llama/expected.json").read_text())["cases"]
    prompt = next(case["prompt"] for case in cases if len(case["prompt"]) == 65)
    rows = load_file(MODELS / "llama/model.safetensors")["model.embed_tokens.weight"][prompt]
    torch.save(rows, out / "embeds.pt")
    torch.save(torch.cat([rows[:3], rows]).float().T.contiguous().T[None, 3:], out / "embeds_view.pt")
    torch.save(dict(rows=rows[:1].clone()), out / "embeds_dict.pt")


def main() -> None:
    args = set_up(__doc__, ["qwen", "smolvlm", "embeds"]).parse_args()
    torch.manual_seed(args.seed)
    write_pictures(args.out_dir / "pictures")
    resize_across_first()
    if args.only in (None, "embeds"):
        make_embeds(args.out_dir)
    if args.only in (None, "qwen"):
        make_qwen(args.out_dir, random.Random(args.seed))
    if args.only in (None, "smolvlm"):
        make_smolvlm(args.out_dir)


if __name__ == "__main__":
    main()
