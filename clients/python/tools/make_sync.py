"""Derive the blocking client from the asyncio one. With --check, only say whether it is up to date."""

import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "src" / "nsbox"
NOTICE = "# Generated from _async by tools/make_sync.py. Do not edit.\n"
RULES = [
    (r"\b(async|await) ", ""),
    (r"\bAsync(?=[A-Z])|\basync_", ""),
    (r"__a(enter|exit)__", r"__\1__"),
    (r"\baclosing\b", "closing"),
    (r"Generator\[bytes, None\]", "Generator[bytes, None, None]"),
]


def derive(source: str) -> str:
    for pattern, replacement in RULES:
        source = re.sub(pattern, replacement, source)
    # Names have changed, and with them their order.
    return NOTICE + re.sub(
        r"(?m)^(from collections\.abc import )(.*)$", lambda m: m[1] + ", ".join(sorted(m[2].split(", "))), source
    )


def main() -> None:
    for source in sorted((PACKAGE / "_async").glob("*.py")):
        target, text = PACKAGE / "_sync" / source.name, derive(source.read_text())
        if "--check" not in sys.argv:
            target.write_text(text)
        elif not target.exists() or target.read_text() != text:
            sys.exit(f"{target} is out of date; run {sys.argv[0]}")


if __name__ == "__main__":
    main()
