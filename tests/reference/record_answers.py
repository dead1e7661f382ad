#!/usr/bin/env python3
"""Record a trained model's greedy answers to a few questions, as transformers computes them in float32.

The file has the `cases` that make_reference.py describes, each with the `messages` that its prompt renders.
"""

import argparse
from pathlib import Path

import torch
import transformers
from make_reference import describe
from random_checkpoint import write_json
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 16
# Without a system message, some templates write today's date into the prompt.
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTIONS = (
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "The password is 'walnut'. " + " ".join(f"Box {i} holds {i * 7 % 23} marbles." for i in range(6)) + " Say it.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("out", type=Path, help="the JSON file to write")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    cases = []
    for question in QUESTIONS:
        messages = [SYSTEM, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        run = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = run.sequences[0, len(prompt) :].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        steps = describe(torch.cat(run.logits).log_softmax(-1))
        cases.append(dict(messages=messages, prompt=prompt, tokens=tokens, text=text, steps=steps))
        print(f"{len(prompt)} + {len(tokens)} tokens: {text!r}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_json(args.out, dict(transformers=transformers.__version__, cases=cases), indent=None)


if __name__ == "__main__":
    main()
