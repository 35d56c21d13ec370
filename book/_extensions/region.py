"""``{region} PATH NAME`` quotes the source between ``# region book:NAME`` and its end marker.

Each marker must be a whole line and occur once, so a lost region fails the build.
"""

import textwrap
from pathlib import Path

from docutils import nodes
from sphinx.util.docutils import SphinxDirective


class Region(SphinxDirective):
    required_arguments = 2

    def run(self):
        relative, name = self.arguments
        path = Path(self.env.srcdir).parent / relative
        self.env.note_dependency(str(path))
        lines = path.read_text(encoding="utf-8").splitlines()
        ends = []
        for marker in (f"# region book:{name}", f"# endregion book:{name}"):
            found = [k for k, line in enumerate(lines) if line.strip() == marker]
            if len(found) != 1:
                raise self.error(f"{relative} has {len(found)} lines that read {marker!r}, not 1")
            ends += found
        code = textwrap.dedent("\n".join(lines[ends[0] + 1 : ends[1]])).strip("\n")
        caption = nodes.container("", nodes.Text(relative), classes=["code-block-caption"])
        quoted = nodes.literal_block(code, code, language="python")
        return [nodes.container("", caption, quoted, classes=["literal-block-wrapper"])]


def setup(app):
    app.add_directive("region", Region)
    return {"parallel_read_safe": True}
