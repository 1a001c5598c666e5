"""Panels of bars side by side, as SVG."""

from collections.abc import Mapping, Sequence

WIDTH, HEIGHT, TOP, BASE = 260, 240, 56, 196


def draw(labels: Sequence[str], caption: str, panels: Mapping[tuple[str, float], Sequence[float]]) -> str:
    """`panels` are by title and target."""
    parts = [f'<rect width="{WIDTH * len(panels)}" height="{HEIGHT}" fill="white"/>']
    for index, ((title, target), values) in enumerate(panels.items()):
        left, step, scale = index * WIDTH + 20, (WIDTH - 40) / len(labels), (BASE - TOP) / max(target, *values)
        middle, line = left + WIDTH / 2 - 20, BASE - target * scale
        parts += [
            _text(middle, 22, title),
            _text(middle, HEIGHT - 8, caption),
            _text(left + 30, line - 5, f"target {target}"),
        ]
        parts.append(f'<path d="M{left} {line:.0f}h{WIDTH - 40}" stroke="#b44" stroke-dasharray="4"/>')
        for place, (label, value) in enumerate(zip(labels, values, strict=True)):
            x, y = left + (place + 0.5) * step, BASE - value * scale
            parts.append(f'<path d="M{x:.0f} {BASE}V{y:.0f}" stroke="#47a" stroke-width="{step * 0.6:.0f}"/>')
            parts += [_text(x, y - 5, f"{value:.2g}"), _text(x, BASE + 16, label)]
    size = f'viewBox="0 0 {WIDTH * len(panels)} {HEIGHT}" font-family="sans-serif" font-size="12" text-anchor="middle"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{text}</text>'
