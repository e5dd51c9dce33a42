"""Where each release's surface and stored home are kept."""

import io
import tarfile
from pathlib import Path

FOLDER = Path(__file__).parent
SURFACE = "surface.json"
HOME = "home.tar.xz"
RELEASES = sorted(FOLDER.glob("[0-9]*"))


def unpack(packed, folder):
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder, filter="data")
    return folder
