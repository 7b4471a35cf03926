"""The site that `make docs` builds. Its root is the repository's, so links work in both."""

import importlib.metadata

project, release = "dloss", importlib.metadata.version("dloss")
extensions = ["myst_parser", "sphinx_external_toc"]
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
external_toc_path = "docs/contents.yml"
myst_heading_anchors = 3

html_theme, html_title = "furo", f"dloss {release}"
html_show_copyright = html_copy_source = False
