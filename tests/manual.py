"""The manual's Python examples, and the output that it shows for them.

`python -m tests.manual docs/tutorial.md` runs a page's examples in full. It writes what each prints
into the `text` block right after it, and copies the pictures that they save to docs/images.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n((?s:.*?))^```\n(\n```text\n(?s:.*?)^```\n)?", re.MULTILINE)


def examples(page):
    return [code for code, _ in EXAMPLE.findall(page.read_text(encoding="utf-8"))]


def refresh(page):
    names = {"__name__": "__main__"}

    def run(match):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(match[1], names)
        lines = [line.rstrip() for line in printed.getvalue().splitlines()]
        output = "\n".join(["", "```text", *lines, "```", ""]) if match[2] else ""
        return f"```python\n{match[1]}```\n{output}"

    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        page.write_text(EXAMPLE.sub(run, text), encoding="utf-8")
        for picture in Path(folder).glob("*.png"):
            shutil.copy(picture, ROOT / "docs" / "images")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(Path(name).resolve())
