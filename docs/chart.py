#!/usr/bin/env python3
"""Draws beside-vllm.svg from the first table in performance.md. Run it after changing that table."""

import re
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
# How each row of the table begins, and its label in the chart.
ROWS = {
    "1 stream": "Decode, 1 stream",
    "16 streams": "Decode, 16 streams",
    "128 streams |": "Decode, 128 streams",
    "128 streams with a JSON": "The same with a JSON schema",
    "Prefill of": "Prefill, prompts of 4,096",
    "Mixed": "2,048 in, 256 out, 128 at once",
}
WIDTH, BARS_LEFT, UNIT_WIDTH, ROW_HEIGHT, TOP = 760, 220, 220, 44, 84
BATON, VLLM = "#2a9d8f", "#9aa0a8"


def number(cell: str) -> float:
    return float(re.sub(r"[^\d.]", "", cell))


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'


def bar(y: int, speed: float, colour: str, label: str) -> str:
    width = speed * UNIT_WIDTH
    rectangle = f'<rect x="{BARS_LEFT}" y="{y}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>'
    return rectangle + text(BARS_LEFT + width + 6, y + 12, label, 'font-size="12"')


def main() -> None:
    lines = (HERE / "performance.md").read_text().splitlines()
    parts = [
        text(16, 26, "Speed beside vLLM 0.26 at its best, over HTTP. Longer is faster.", 'font-weight="600"'),
        text(
            16,
            46,
            "One H200, random bf16 weights of DeepSeek-V2-Lite's shape, both roles in one worker",
            'font-size="12"',
        ),
        text(BARS_LEFT, 72, "■ Baton", f'fill="{BATON}"'),
        text(BARS_LEFT + 80, 72, "■ vLLM", 'fill="#6b7078"'),
    ]
    for index, (start, label) in enumerate(ROWS.items()):
        row = next(line for line in lines if line.startswith(f"| {start}"))
        _, baton, _, vllm, _ = (cell.strip() for cell in row.strip("|").split("|"))
        is_time = baton.endswith("ms")
        speed = number(vllm) / number(baton) if is_time else number(baton) / number(vllm)
        unit, y = " a token" if is_time else " tokens/s", TOP + index * ROW_HEIGHT
        parts.append(text(BARS_LEFT - 10, y + 21, label, 'text-anchor="end"'))
        parts.append(bar(y, speed, BATON, f"{baton}{unit}, {speed:.2f}×"))
        parts.append(bar(y + 17, 1, VLLM, vllm))
    height = TOP + len(ROWS) * ROW_HEIGHT + 4
    (HERE / "beside-vllm.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#22252a">\n'
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    main()
