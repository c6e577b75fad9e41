"""A small stock list. Tests and benchmarks ask a model to edit this file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass
class Item:
    name: str
    count: int
    price_cents: int


class Inventory:
    def __init__(self) -> None:
        self.items: dict[str, Item] = {}

    def add(self, name: str, count: int, price_cents: int) -> None:
        if count <= 0:
            raise ValueError(f"cannot add {count} of {name}")
        item = self.items.setdefault(name, Item(name, 0, price_cents))
        item.count += count

    def remove(self, name: str, count: int) -> None:
        item = self.items.get(name)
        if item is None or item.count < count:
            raise ValueError(f"not enough {name} in stock")
        item.count -= count

    def value_cents(self) -> int:
        return sum(item.count * item.price_cents for item in self.items.values())

    def running_low(self, limit: int) -> list[str]:
        return sorted(name for name, item in self.items.items() if item.count < limit)

    def save(self, path: Path) -> None:
        rows = [asdict(item) for item in self.items.values()]
        path.write_text(json.dumps(rows, indent=2), encoding="utf-8")
