"""Draw the README's chart.

checkpoint-engine bench --suite alternatives --json | python benchmarks/chart.py > docs/alternatives.svg
"""

import json
import sys
from html import escape

WIDTH, LABELS, ROW = 720, 250, 34


def chart(results: dict) -> str:
    rows = results["rows"]
    bars = [("checkpoint-engine: publish", rows[0]["value"])]
    bars += sorted(((row["baseline"], row["baseline_value"]) for row in rows), key=lambda bar: bar[1])
    per_second, height = (WIDTH - LABELS - 70) / max(seconds for _, seconds in bars), ROW * len(bars) + 52
    title = f"Seconds to get {results['scale']:g} GB into two workers, on {results['machine']['cores']} CPU cores"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" '
        'font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="12" y="26" font-weight="bold">{title}</text>',
    ]
    for number, (label, seconds) in enumerate(bars):
        top, length, colour = 44 + ROW * number, seconds * per_second, "#afb8c1" if number else "#0969da"
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 17}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length:.0f}" height="24" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6:.0f}" y="{top + 17}">{seconds:.2f} s</text>',
        ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.load(sys.stdin)))
