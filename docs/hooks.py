"""An MkDocs hook that makes pages of the repository's top-level documents.

Their links are written for readers of the repository. Here they are turned into links between
pages, so the strict build checks them too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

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
