"""Shows a run as one HTML page. Python gathers JSON, which the scripts in `assets/` draw.

page        the HTML file
facts       the JSON, of which `parameters`, `lineage` and `timeline` each make a part
"""

from manyfit.display.report.page import is_report, page_of

__all__ = ["is_report", "page_of"]
