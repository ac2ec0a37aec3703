"""Fills in the flame graph's page. It fetches nothing, and runs no script but its own."""

from importlib import resources

import jinja2
from markupsafe import Markup

from hangwatch_coordinator.model.documents import FlameGraphDocument, ProfileDocument
from hangwatch_coordinator.render.html_page import csp_hash, without_controls
from hangwatch_coordinator.render.profile_text import differing_ranks, place_text, profile_title


def flame_graph_html(job: ProfileDocument, stacks: FlameGraphDocument) -> str:
    files = resources.files(__package__)
    page, style, script = (
        (files / f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; style-src {csp_hash(style)}; script-src {csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    frames = [
        {name: without_controls(value) for name, value in each.items()} for each in stacks["frames"]
    ]
    environment = jinja2.Environment(
        autoescape=True,
        finalize=without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(ranks=differing_ranks, place=place_text)
    return environment.from_string(page).render(
        job=job,
        title=profile_title(job),
        stacks={**stacks, "frames": frames},
        policy=policy,
        style=Markup(style),
        script=Markup(script),
    )
