"""The pages link to source files, as suits reading them in the repository. Give each such file a page."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

LINK = re.compile(r"(?<=\]\()\.\./[^)#]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs = Path(config.docs_dir).resolve()
    sources: set[Path] = set()
    for page in files.documentation_pages():
        text = page.content_string
        for link in set(LINK.findall(text)):
            target = (docs / page.src_uri).parent.joinpath(link).resolve()
            # A link to nothing is left as it is, for strict mode to report.
            if target.is_file() and not target.is_relative_to(docs):
                sources.add(target)
                text = text.replace(f"]({link})", f"]({'../' * page.src_uri.count('/')}{_uri(target, docs)})")
        page.content_string = text
    for source in sorted(sources):
        title, code = source.relative_to(docs.parent).as_posix(), source.read_text("utf-8")
        content = f"# `{title}`\n\n````{source.suffix[1:]}\n{code}\n````\n"
        files.append(
            File.generated(config, _uri(source, docs), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def _uri(source: Path, docs: Path) -> str:
    return f"source/{source.relative_to(docs.parent).as_posix().lstrip('.')}.md"
