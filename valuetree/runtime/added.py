"""Settings that came after users could write methods and store work of their own.

Two promises rest on this mark. A plug-in method's field keeps its name even if such a setting has
it too. And stored work that knows nothing of such a setting was made at its default.
"""

from valuetree.runtime.settings import Settings

ADDED = "added"
"""Goes in a field's `Annotated`."""


def added_names(settings: type[Settings]) -> set[str]:
    """The names of the fields that bear the mark."""
    return {name for name, field in settings.options().items() if ADDED in field.metadata}


def added_at_default(settings: Settings) -> set[str]:
    """The marked fields that change nothing, which a stored identity therefore leaves out."""
    fields = type(settings).model_fields
    names = added_names(type(settings))
    return {name for name in names if getattr(settings, name) == fields[name].default}
