"""The page at `/`. It holds nothing of the models, and asks the API as any client does."""

from importlib.resources import files

import jinja2
from starlette.responses import HTMLResponse

from valuetree.side_by_side import FULL_TINT

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
)


def playground() -> HTMLResponse:
    """With the report's style and elements."""
    own = files("valuetree.serve")
    report = files("valuetree.report")
    scripts = [report / "scripts/elements.js", own / "playground.js"]
    page = jinja2.Template((own / "playground.html").read_text("utf-8")).render(
        style=(report / "page.css").read_text("utf-8"),
        script="\n".join(script.read_text("utf-8") for script in scripts),
        full_tint=FULL_TINT,
    )
    return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})
