"""The manual's pages and their snippets."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
TEXT = {name: path.read_text() for name, path in PAGES.items()}
SNIPPETS = {
    f"{name} {number}": code
    for name, text in TEXT.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.S))
}
