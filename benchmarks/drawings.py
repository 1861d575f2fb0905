"""Draws charts, shapes and signs by program, each with a question about it."""

import json
import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_COLOURS = ["red", "blue", "green", "orange", "purple", "black", "brown", "pink"]
_TOPICS = ["Sales", "Visitors", "Rainfall", "Profit", "Votes", "Exports", "Scores", "Costs"]
_LABELS = [
    ["Jan", "Feb", "Mar", "Apr", "May"],
    ["2019", "2020", "2021", "2022", "2023"],
    ["Spain", "India", "Japan", "Chile", "Kenya"],
    ["Apples", "Pears", "Plums", "Limes", "Figs"],
]
_HEADINGS = ["Notice", "Warning", "Welcome", "Reminder", "For sale", "Closed"]
_SUBJECTS = ["The library", "Our shop", "The station", "This road", "The museum", "The pool", "The cafe", "Room 12"]
_EVENTS = ["opens at", "closes at", "is full until", "is cleaned at", "is free after"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_ABOUT_ANY = ["Describe this image in detail.", "What does this image show? Explain.", "Can you describe this image?"]

type _Drawing = Callable[[ImageDraw.ImageDraw, random.Random, int, int], list[str]]
"""Draws on a canvas of that width and height, and returns the questions that suit its kind."""


def write_prompts(path: Path, count: int, seed: int) -> Path:
    """Writes JSON Lines in LLaVA's format, with the images in a folder beside it. An existing file is kept."""
    if path.exists():
        return path
    generator, records = random.Random(seed), []
    kinds: dict[str, _Drawing] = {"charts": _chart, "shapes": _shapes, "text": _sign}
    (path.parent / path.stem).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        kind, size = list(kinds)[number % len(kinds)], (generator.randint(420, 640), generator.randint(340, 480))
        image, name = Image.new("RGB", size, "white"), f"{path.stem}/{number}.png"
        question = generator.choice([*kinds[kind](ImageDraw.Draw(image), generator, *size), *_ABOUT_ANY])
        image.save(path.parent / name)
        turn = {"from": "human", "value": f"<image>\n{question}"}
        records.append({"source": kind, "image": name, "conversations": [turn]})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _write(canvas: ImageDraw.ImageDraw, x: float, y: float, text: str, size: int, colour: str = "black") -> None:
    canvas.text((x, y), text, colour, ImageFont.load_default(size), anchor="mm")


def _chart(canvas: ImageDraw.ImageDraw, generator: random.Random, width: int, height: int) -> list[str]:
    labels, colour = generator.choice(_LABELS)[: generator.randint(3, 5)], generator.choice(_COLOURS)
    floor, step, points = height - 50, (width - 80) / len(labels), []
    has_bars = generator.random() < 0.6
    _write(canvas, width / 2, 28, generator.choice(_TOPICS), 28)
    canvas.line([(40, 60), (40, floor), (width - 30, floor)], "black", 2)
    for number, label in enumerate(labels):
        value = generator.randint(10, 99)
        x, y = 40 + step * (number + 0.5), floor - value * (floor - 90) / 100
        points.append((x, y))
        if has_bars:
            canvas.rectangle((x - step / 3, y, x + step / 3, floor), colour)
        _write(canvas, x, y - 16, str(value), 20)
        _write(canvas, x, floor + 20, label, 20)
    if not has_bars:
        canvas.line(points, colour, 4)
    return ["Summarise this chart in detail."]


def _shapes(canvas: ImageDraw.ImageDraw, generator: random.Random, width: int, height: int) -> list[str]:
    cells = [(width * (column + 0.5) / 3, height * (row + 0.5) / 2) for column in range(3) for row in range(2)]
    for x, y in generator.sample(cells, generator.randint(1, 4)):
        circle, sides = (x, y, generator.randint(35, 65)), generator.choice([0, 3, 4, 5, 6])
        if sides:
            canvas.regular_polygon(circle, sides, fill=generator.choice(_COLOURS))
        else:
            canvas.circle(circle[:2], circle[2], generator.choice(_COLOURS))
    return ["Describe the shapes, their colours and where they are."]


def _sign(canvas: ImageDraw.ImageDraw, generator: random.Random, width: int, height: int) -> list[str]:
    canvas.rectangle((10, 10, width - 10, height - 10), outline=generator.choice(_COLOURS), width=6)
    _write(canvas, width / 2, 70, generator.choice(_HEADINGS), 44, generator.choice(_COLOURS))
    time = f"{generator.randint(1, 12)} {generator.choice(['am', 'pm'])}"
    lines = [generator.choice(_SUBJECTS), f"{generator.choice(_EVENTS)} {time}", f"on {generator.choice(_DAYS)}"]
    for number, line in enumerate(lines):
        _write(canvas, width / 2, 150 + 55 * number, line, 32)
    return ["Read the sign, and explain what it means."]
