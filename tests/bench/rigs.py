"""The two rigs: a machine with a large card as it is, and the same machine held to the balance of a small box."""

import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from footprint import cores, vram

SMALL_CARD_MIB = 12288
# What Terrace leaves free of a small card, and what the large card's driver keeps beyond a small one's.
RESERVE_MIB, DRIVER_MIB = 450, 500


@dataclass(frozen=True)
class Rig:
    cores: int
    # For small_card.c, which is loaded only if there are any.
    card: dict[str, str] = field(default_factory=dict)
    terrace_flags: str = ""

    def launcher(self, is_terrace: bool) -> list[str]:
        """What stands before a server's command. llama.cpp keeps the code that it was built with."""
        if not self.card:
            return []
        card = [f"{name}={value}" for name, value in self.card.items() if is_terrace or name != "SMALL_CARD_ARCH"]
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[: self.cores]))
        return ["taskset", "-c", allowed, "env", f"LD_PRELOAD={small_card_library()}", *card]


BIG = Rig(cores())
SMALL = Rig(
    min(6, cores()),
    {"SMALL_CARD_SMS": "16", "SMALL_CARD_ARCH": "86"},
    f"--simd avx2 --cache-dir {tempfile.gettempdir()}/small-cache",
)


@cache
def small_card_library() -> str:
    if built := os.environ.get("SMALL_CARD_LIBRARY"):
        return built
    library, headers = f"{tempfile.gettempdir()}/small_card.so", os.environ.get("CUDA_HOME", "/usr/local/cuda")
    source = Path(__file__).with_name("small_card.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-I{headers}/include", source, "-o", library, "-ldl"], check=True)
    return library


def held_to_small_card() -> str:
    """Terrace's flag for using no more of the card than it would of one with 12 GiB."""
    return f"--vram-reserve-mib {RESERVE_MIB + max(0, vram().total_mib - SMALL_CARD_MIB - DRIVER_MIB)}"
