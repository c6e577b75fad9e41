#!/usr/bin/env python3
"""Draw decode speed by cache size as an SVG: chart.py < figures.jsonl > docs/speed.svg.

The figures are those of side_by_side.py's configuration `shares`.
"""

import argparse
import json
import sys

from configurations import RIVAL
from standings import Standings

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 340, 52, 548, 44, 292
COLOURS = {"Terrace": "#0b6bcb", RIVAL: "#b4530a"}
GRID_STEP = 100


def text(x: float, y: float, words: object, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def draw(speeds: dict[str, dict[float, float]]) -> list[str]:
    """The chart's SVG elements, from each engine's tokens a second, by the percentage of experts on the card."""
    top_speed = GRID_STEP * (int(max(max(line.values()) for line in speeds.values())) // GRID_STEP + 1)

    def place(share: float, speed: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * share / 100, BOTTOM - (BOTTOM - TOP) * speed / top_speed

    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>']
    shapes.append(text(LEFT, 22, "Decode on the yardstick, tokens a second", "start"))
    shapes.append(text((LEFT + RIGHT) / 2, HEIGHT - 10, "experts on the card"))
    for level in range(0, top_speed + 1, GRID_STEP):
        y = place(0, level)[1]
        shapes += [f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke="#ddd"/>', text(LEFT - 8, y + 4, level, "end")]
    shapes += [text(place(share, 0)[0], BOTTOM + 18, f"{share:g}%") for share in speeds["Terrace"]]
    for engine, line in speeds.items():
        colour, points = COLOURS[engine], [place(share, speed) for share, speed in line.items()]
        corners = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
        shapes.append(f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for (x, y), speed in zip(points, line.values(), strict=True):
            shapes.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>')
            shapes.append(text(x, y - 10, round(speed), colour=colour))
        shapes.append(text(points[-1][0] + 12, points[-1][1] + 4, engine, "start", colour))
    return shapes


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    speeds: dict[str, dict[float, float]] = {}
    standings = Standings(list(map(json.loads, sys.stdin)))
    for server in standings.runs:
        if server[0] == "shares" and (speed := standings.median(server, "decode")):
            engine, _, share = server[1].removesuffix("%").rpartition("-")
            speeds.setdefault(engine or "Terrace", {})[float(share)] = speed
    if "Terrace" not in speeds:
        sys.exit("the input has no lines of the configuration `shares`")
    size, font = f'width="{WIDTH}" height="{HEIGHT}"', 'font-family="sans-serif" font-size="13"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *draw(speeds), "</svg>", sep="\n")


if __name__ == "__main__":
    main()
