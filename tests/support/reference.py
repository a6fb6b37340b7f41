"""Writes the manual's pages of settings and routes, from the code.

./run python -m tests.support.reference
"""

import ast
import inspect
from enum import Enum
from itertools import pairwise
from types import SimpleNamespace

from perdure.api import narrow_keys
from perdure.api.app import create_app
from perdure.api.routing import OPEN_PATHS
from perdure.domain.base import now
from perdure.domain.errors import Forbidden
from perdure.domain.key_scopes import KeyScope
from perdure.settings import Settings
from perdure.store.agents.keys import ApiKey, KeyAccess
from tests.support.helpers import ROOT

NOTE = "<!-- Made by `./run python -m tests.support.reference`. -->"
SETTINGS = """Each is an environment variable. Give the API and the workers the same ones. Providers' keys are in
[Models and providers](providers.md)."""
ROUTES = """A running server has each one's fields at `/docs`. A full key can use them all, and the second column has
[the narrower keys](security.md#what-each-key-can-do) that can."""


def default_of(name):
    field = Settings.model_fields[name]
    default = None if field.default_factory else field.default
    if isinstance(default, bool):
        return str(default).lower()
    if isinstance(default, int | float):
        return f"{default:,}"
    return f"`{default.value if isinstance(default, Enum) else default}`" if default else ""


def settings_page():
    source = inspect.getsource(Settings)
    lines, page = source.splitlines(), [f"# Settings\n\n{NOTE}\n\n{SETTINGS}"]
    for field, following in pairwise(ast.parse(source).body[0].body):
        if not isinstance(field, ast.AnnAssign) or (name := field.target.id) not in Settings.model_fields:
            continue
        if (above := lines[field.lineno - 2].strip()).startswith("# "):
            page.append(f"\n#{above}\n\n| Variable | Default | Meaning |\n|---|---|---|")
        assert isinstance(following, ast.Expr), f"{name} needs a docstring"
        page.append(f"| `PERDURE_{name.upper()}` | {default_of(name)} | {' '.join(following.value.value.split())} |")
    return "\n".join(page) + "\n"


def narrow_keys_for(route):
    blank = ApiKey(id="", tenant_id="", name=None, hint="", created_at=now())
    keys = {scope.value: blank.but(access=KeyAccess.SCOPED, scopes=[scope]) for scope in KeyScope}
    for name, key in (keys | {"talk": blank.but(access=KeyAccess.TALK)}).items():
        try:
            narrow_keys.check_route(key, route, ())
        except Forbidden:
            continue
        yield name


def routes_page():
    app = create_app(SimpleNamespace(runtime=SimpleNamespace(settings=SimpleNamespace(allowed_origins=[]))))
    rows = {}
    for path, methods in app.openapi()["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            keys = "needs none" if path.startswith(OPEN_PATHS) else ", ".join(narrow_keys_for(route))
            rows.setdefault(operation["tags"][0], []).append(
                f"| `{route}` | {keys} | {operation['summary'].capitalize()} |"
            )
    tables = (
        f"\n## {tag.capitalize()}\n\n| Route | Keys | Does |\n|---|---|---|\n" + "\n".join(rows[tag])
        for tag in sorted(rows)
    )
    return "\n".join([f"# Routes\n\n{NOTE}\n\n{ROUTES}", *tables]) + "\n"


PAGES = {ROOT / "docs/settings.md": settings_page, ROOT / "docs/routes.md": routes_page}

if __name__ == "__main__":
    for path, make in PAGES.items():
        path.write_text(make())
