"""Figures for people to read."""


def show_bytes(size: float) -> str:
    for power, unit in [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size:.0f} B"


def show_seconds(seconds: float) -> str:
    for scale, unit in [(1, "s"), (1e-3, "ms")]:
        if seconds >= scale:
            return f"{seconds / scale:,.2f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def show_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
