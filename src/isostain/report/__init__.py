"""Write evaluations and slide quality as HTML and CSV, and choose templates from a cohort."""

from isostain.report.files import ResultFiles
from isostain.report.template_selection import choose_templates

__all__ = ["ResultFiles", "choose_templates"]
