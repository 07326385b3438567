"""A MkDocs hook that gives the site a page for each file outside docs/ that the manual links to.

The pages link to the examples and the changelog by their paths in the repository, so that they can be read as plain
files. MkDocs publishes only docs/, so on the site those links lead to copies under repository/.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
PROJECT = DOCS.parent
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")


def on_files(files, config):
    sources = [Path(page.abs_src_path) for page in files.documentation_pages()]
    targets = {(source.parent / link).resolve() for source in sources for link in LINK.findall(source.read_text())}
    for target in sorted(filter(is_outside, targets)):
        files.append(File.generated(config, str(site_path(target).relative_to(DOCS)), content=as_markdown(target)))
    return files


def on_page_markdown(markdown, page, **_):
    return markdown if page.file.generated_by else relinked(markdown, Path(page.file.abs_src_path))


def is_outside(path):
    """A path that does not exist is left alone, so that MkDocs reports its link."""
    return path.exists() and path.is_relative_to(PROJECT) and not path.is_relative_to(DOCS)


def site_path(path):
    if not is_outside(path):
        return path
    return DOCS / "repository" / f"{str(path.relative_to(PROJECT)).removesuffix('.md')}.md"


def relinked(markdown, source):
    def relink(link):
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(site_path(target), site_path(source).parent) if target.exists() else link[0]

    return LINK.sub(relink, markdown)


def as_markdown(path):
    if path.suffix == ".md":
        return relinked(path.read_text(), path)
    if path.is_file():
        return f"# `{path.relative_to(PROJECT)}`\n\n{code_block(path)}"
    members = sorted(it for it in path.rglob("*") if it.suffix in (".py", ".yaml"))
    sections = (f"## `{it.relative_to(path)}`\n\n{code_block(it)}" for it in members)
    return "\n".join([f"# `{path.relative_to(PROJECT)}/`\n", *sections])


def code_block(path):
    return f"````{path.suffix[1:]}\n{path.read_text()}````\n"
