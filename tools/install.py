"""Installs Paddock and the named extras with uv, from wherever pip has been told to look.

uv downloads, unpacks and compiles the kernels all at once, but reads none of pip's settings. The
Makefile runs this in a nearly empty environment, so it uses the standard library alone.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

_VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "constraint": "UV_CONSTRAINT",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_INDEX_URL",
    "proxy": "ALL_PROXY",
    "timeout": "UV_HTTP_TIMEOUT",
    "trusted-host": "UV_INSECURE_HOST",
}


def pip_settings(listing: str) -> dict[str, str]:
    """What `pip install` would use, of all that `pip config list` prints."""
    lines = [line.partition("=") for line in listing.splitlines()]
    return {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # each overrides those before it
        for name, _, value in lines
        if name.startswith(section)
    }


def uv_variables(settings: dict[str, str]) -> dict[str, str]:
    """Variables and not flags, since an index's URL may hold a password."""
    # pip takes the best version in any index, and trusts the system's certificates.
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_SYSTEM_CERTS": "true"}
    for name, value in settings.items():
        if name in _VARIABLES and value:
            variables[_VARIABLES[name]] = ("," if name == "find-links" else " ").join(value.split())
    return variables


def main(extras: list[str]) -> int:
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = pip_settings(listing)
    variables = uv_variables(settings) | dict(os.environ)
    variables["UV_CONSTRAINT"] = f"constraints.txt {variables.get('UV_CONSTRAINT', '')}".strip()
    command = [str(Path(sys.executable).with_name("uv")), "pip", "install", "--quiet"]
    if settings.get("no-index", "").lower() in ("1", "on", "true", "yes"):
        command.append("--no-index")
    # On standard input, because uv builds a folder that is named on its command line every time.
    command += ["--python", sys.executable, "--requirements", "-"]
    wanted = f"--editable .[{','.join(extras)}]"
    return subprocess.run(command, input=wanted, text=True, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
