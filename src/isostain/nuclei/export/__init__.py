"""Write nuclei as tables, outlines and previews."""
