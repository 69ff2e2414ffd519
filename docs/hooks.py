"""MkDocs hooks that make pages of the top-level documents, and a table of tshard's patches.

Those documents' links are written for readers of the repository. Here they are turned into links
between pages, so the strict build checks them too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

from tshard.patches import PATCHES, Trigger

ROOT = Path(__file__).parents[1]
PAGE_OF = {
    "README.md": "index.md",
    "CHANGELOG.md": "reference/changelog.md",
    "CONTRIBUTING.md": "contributing/index.md",
}
LINKED_FILE = re.compile(r"(?<=\]\()[\w/.-]+\.md")


def as_page(text, page):
    def relink(match):
        target = PAGE_OF.get(match[0], match[0].removeprefix("docs/"))
        return posixpath.relpath(target, posixpath.dirname(page) or ".")

    return LINKED_FILE.sub(relink, text)


def on_files(files, config):
    for name, page in PAGE_OF.items():
        text = (ROOT / name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=as_page(text, page)))
    return files


def table_of_patches():
    lines = []
    for trigger in Trigger:
        lines += [f"## When {trigger.value}", ""]
        lines += ["| What | Why | Torch | Unnecessary once there is |", "|---|---|---|---|"]
        for patch in PATCHES:
            if patch.trigger is trigger:
                versions = f"before {patch.before_torch}" if patch.before_torch else "all"
                lines.append(
                    f"| {patch.target} | {patch.reason} | {versions} | {patch.ends_with} |"
                )
        lines.append("")
    return "\n".join(lines)


def on_page_markdown(markdown, **context):
    return markdown.replace("<!-- The table of tshard/patches.py -->", table_of_patches())
