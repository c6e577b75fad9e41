"""What side_by_side.py can time: each configuration's servers, and the speed that the project demands of them."""

from dataclasses import dataclass, field

from measurements import CLIFF_TOKENS, TURN_TOKENS
from rigs import BIG, SMALL, SMALL_CARD_MIB, Rig, held_to_small_card

RIVAL = "llama.cpp"


@dataclass(frozen=True)
class Setup:
    """One start of a server. In `flags`, {model} stands for the model's path."""

    name: str
    flags: str
    measurements: str

    @property
    def is_rival(self) -> bool:
        return self.name.startswith(RIVAL)


@dataclass(frozen=True)
class Bar:
    """A bound on a figure of a Terrace setup, divided by the figure `over` of the setup `against`.

    Against llama.cpp, the best of its setups counts. With no setup to be against, the bound is on the figure itself.
    """

    setup: str
    figure: str
    bound: float
    against: str = RIVAL
    over: str = ""
    is_upper: bool = False


@dataclass(frozen=True)
class Configuration:
    model: str
    rig: Rig
    # For each of Terrace's setups.
    flags: str
    setups: list[Setup]
    bars: list[Bar] = field(default_factory=list)


def rival(flags: str, measurements: str) -> Setup:
    return Setup(RIVAL, flags, measurements)


def rival_with_cache(mib: int, measurements: str, flags: str = "") -> Setup:
    """Its best for decode: the experts stay in RAM, and the card caches some."""
    return rival(f"-cmoe --moe-cache-mib {mib} {flags}", measurements)


def rival_with_layers(in_ram: int, measurements: str, flags: str = "") -> Setup:
    """Its best for prefill: the card holds as many experts, but as whole layers."""
    return Setup(f"{RIVAL}-layers", f"-ncmoe {in_ram} {flags}", measurements)


def turn_bars(setup: str) -> list[Bar]:
    return [Bar(setup, f"turn_{tokens}_ms", 1.4) for tokens in TURN_TOKENS]


def cliff_bar(setup: str) -> Bar:
    """A turn just above a small window is no slower, for each of its tokens, than one just below."""
    below, above = CLIFF_TOKENS
    return Bar(setup, f"turn_{above}_ms", round(below / above, 2), setup, f"turn_{below}_ms")


def sampling_bars(setup: str) -> list[Bar]:
    """Where there should be no loss at all, the bound leaves 3% for noise."""
    return [
        Bar(setup, "schema", 0.9, setup, "no_schema"),
        Bar(setup, "beside_schema", 0.97, setup, "beside_plain"),
        Bar(setup, "penalty_long", 0.97, setup, "penalty_short"),
    ]


def third_on_card(model: str, cache_mib: int, layers_in_ram: int) -> Configuration:
    setups = [
        Setup("terrace", "", "decode"),
        rival_with_cache(cache_mib, "decode"),
        rival_with_layers(layers_in_ram, "prefill"),
    ]
    bars = [Bar("terrace", "decode", 2.0), Bar("terrace", "prefill", 1.2)]
    return Configuration(model, SMALL, "--expert-cache 33.3% --max-context 8192", setups, bars)


def forecast_setups(measurement: str) -> list[Setup]:
    return [Setup("terrace", "", f"{measurement} bits"), Setup("no-forecast", "--no-forecast", f"{measurement} bits")]


def shifting_on(rig: Rig) -> Configuration:
    rivals = [rival_with_cache(QUARTER_MIB, "decode", CONTEXT), rival_with_layers(36, "prefill", CONTEXT)]
    return Configuration("shifting", rig, QUARTER, [*forecast_setups("decode"), *rivals])


def granite_on(rig: Rig) -> Configuration:
    return Configuration("granite", rig, "--expert-cache 25%", forecast_setups("prose"))


# With the same context and cache, llama.cpp takes no less VRAM than Terrace.
QUARTER, QUARTER_MIB, CONTEXT = "--expert-cache 25% --max-context 32768", 3888, "-c 32768"
ALL = "--expert-cache 100% --max-context 32768"
LONG_BATCHES = f"{CONTEXT} -b 8192 -ub 8192"
NO_MTP, MTP = "--mtp off", "--mtp {model}.mtp"
HELD = held_to_small_card()
# Strata's usual line, but for its reserve, which HELD gives.
STRATA = (
    f"--expert-cache auto --prefill auto --spec 4 --spec-min-p 0.7 {MTP} --max-context 131072 --kv int8"
    " --kv-resident 32768 --pcie-frac 0.55 --ple-io direct --vision"
)

CONFIGURATIONS = {
    "big-all": Configuration(
        "yardstick",
        BIG,
        ALL,
        [Setup("terrace", "", "decode long schema penalty cliff"), rival(CONTEXT, "decode long")],
        [
            Bar("terrace", "prefill", 2.1),
            Bar("terrace", "prefill_32000", 1.4),
            Bar("terrace", "decode", 2.75),
            *sampling_bars("terrace"),
            cliff_bar("terrace"),
        ],
    ),
    "big-quarter": Configuration(
        "yardstick",
        BIG,
        QUARTER,
        [
            Setup("terrace", "", "decode turns long"),
            rival_with_cache(QUARTER_MIB, "decode turns", CONTEXT),
            rival_with_layers(36, "prefill turns long", LONG_BATCHES),
        ],
        [Bar("terrace", "prefill_32000", 1.6), Bar("terrace", "decode", 3.2), *turn_bars("terrace")],
    ),
    "small-quarter": Configuration(
        "yardstick",
        SMALL,
        QUARTER,
        [
            Setup("terrace", "", "decode turns"),
            rival_with_cache(QUARTER_MIB, "decode turns", CONTEXT),
            rival_with_layers(36, "prefill turns", CONTEXT),
        ],
        turn_bars("terrace"),
    ),
    "big-shifting": shifting_on(BIG),
    "small-shifting": shifting_on(SMALL),
    "big-granite": granite_on(BIG),
    "small-granite": granite_on(SMALL),
    "big-qwen": Configuration(
        "qwen3.6",
        BIG,
        "--expert-cache 100% --max-context 8192",
        [Setup("terrace", NO_MTP, "decode bits"), Setup("mtp", MTP, "decode bits")],
        [Bar("mtp", "decode", 1.5, "terrace")],
    ),
    "small-qwen": Configuration(
        "qwen3.6",
        SMALL,
        f"{HELD} --max-context 8192",
        [
            Setup("terrace", NO_MTP, "decode turns cliff clients bits"),
            Setup("mtp", MTP, "decode bits"),
            rival_with_cache(8400, "decode turns"),
        ],
        [
            Bar("mtp", "decode", 1.2, "terrace"),
            Bar("terrace", "four_clients", 1.7, "terrace", "one_client"),
            *turn_bars("terrace"),
            cliff_bar("terrace"),
        ],
    ),
    "small-flash-next": Configuration(
        "flash-next",
        SMALL,
        f"{HELD} --max-context 8192",
        [
            Setup("terrace", NO_MTP, "decode bits"),
            Setup("mtp", MTP, "decode bits"),
            rival_with_cache(5900, "decode"),
            Setup("strata", STRATA, "decode huge"),
        ],
        [
            Bar("terrace", "prefill", 1.9),
            Bar("terrace", "decode", 2.3),
            Bar("mtp", "decode", 0.98, "terrace"),
            Bar("strata", "experts", 3400, against=""),
            Bar("strata", "decode", 2.2),
            Bar("strata", "decode_130000", 0.75, "strata", "decode"),
            Bar("strata", "peak_vram_mib", SMALL_CARD_MIB, against="", is_upper=True),
        ],
    ),
    "small-gpt-oss": third_on_card("gpt-oss-20b", 3227, 16),
    "small-gemma4": third_on_card("gemma4", 4386, 20),
    "small-glm": third_on_card("glm-4.7-flash", 5348, 32),
    "shares": Configuration(
        "yardstick",
        BIG,
        "--max-context 8192",
        [
            *(Setup(f"{share}%", f"--expert-cache {share}%", "decode gaps bits") for share in (12.5, 25, 50, 75, 100)),
            Setup(f"{RIVAL}-25%", f"-cmoe --moe-cache-mib {QUARTER_MIB}", "decode"),
            Setup(f"{RIVAL}-50%", f"-cmoe --moe-cache-mib {2 * QUARTER_MIB}", "decode"),
            Setup(f"{RIVAL}-100%", "", "decode"),
        ],
    ),
    "granite": Configuration(
        "granite-q4_k_m",
        BIG,
        "--expert-cache 50%",
        [
            Setup("terrace", "", "prose bits"),
            rival_with_cache(349, "prose"),
            rival_with_layers(12, "prose"),
        ],
    ),
    "granite-cpu": Configuration(
        "granite-q4_k_m",
        BIG,
        "--device host",
        [
            Setup("terrace", "", "prose"),
            rival(f"-ngl 0 -dev none -t {BIG.cores}", "prose"),
            # Its threads spin at barriers, so it may do better with cores to spare.
            Setup(f"{RIVAL}-spare", f"-ngl 0 -dev none -t {max(1, BIG.cores - 2)}", "prose"),
        ],
    ),
}
