"""All that outside programs may rely on, as plain data that two versions can be compared by."""

from tools.surface import commands, python, routes
from tools.surface.schemas import Surface


def current_surface() -> Surface:
    command_line = commands.describe() | commands.describe_files()
    return python.describe() | command_line | routes.describe(routes.openapi())
