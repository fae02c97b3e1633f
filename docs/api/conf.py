"""Sphinx configuration for the API reference."""

from importlib.metadata import version as get_version

project = "isostain"
release = get_version(project)
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give types, with shapes and units
autodoc_preserve_defaults = True
napoleon_use_ivar = True
html_show_copyright = False
suppress_warnings = ["ref.python"]  # a type such as "slide" is a word, not a link
