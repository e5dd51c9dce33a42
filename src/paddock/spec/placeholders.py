"""Templates such as `{bot_name}: {message}`, whose placeholders are plain names."""

import string
from collections.abc import Collection

MAX_TEMPLATE_CHARACTERS = 20_000
MAX_PLACEHOLDERS = 32  # in one template, so that it cannot multiply a long text without bound


def check_template(template: str, names: Collection[str]) -> str:
    """A template that passes is safe for `str.format`. Raises `ValueError`, as validators do."""
    advice = f"Use {', '.join(f'{{{name}}}' for name in names)}, or {{{{ and }}}} for a brace"
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"A template may have {MAX_TEMPLATE_CHARACTERS:,} characters at most")
    try:
        fields = [field for _, *field in string.Formatter().parse(template) if field[0] is not None]
    except ValueError:
        raise ValueError(f"A brace has no partner. {advice}") from None
    for name, format_spec, conversion in fields:
        if name not in names:
            raise ValueError(f"{{{str(name)[:40]}}} is no placeholder of this template. {advice}")
        if format_spec or conversion:
            raise ValueError(f"A placeholder is a plain name. Write {{{name}}}")
    if len(fields) > MAX_PLACEHOLDERS:
        raise ValueError(f"A template may have {MAX_PLACEHOLDERS} placeholders at most")
    return template
