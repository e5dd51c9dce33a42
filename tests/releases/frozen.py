"""Where each release's surface and stored home are kept."""

from pathlib import Path

FOLDER = Path(__file__).parent
SURFACE = "surface.json"
HOME = "home.tar.xz"
RELEASES = sorted(FOLDER.glob("[0-9]*"))
