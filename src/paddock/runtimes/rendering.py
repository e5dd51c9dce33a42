"""Writes the YAML that the template stage and `paddock manifest` show."""

import io

from ruamel.yaml import YAML


def to_yaml(*documents: object) -> str:
    yaml = YAML()
    yaml.version = (1, 1)  # as Kubernetes reads it, so that `no` and `on` are quoted
    yaml.width = 1 << 20
    yaml.representer.ignore_aliases = lambda data: True
    text = io.StringIO()
    yaml.dump_all(documents, text)
    lines = text.getvalue().splitlines(keepends=True)
    return "".join(line for line in lines if line not in ("%YAML 1.1\n", "...\n"))[len("---\n") :]
