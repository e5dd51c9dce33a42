"""Writes the YAML that the template stage and `paddock manifest` show."""

import io

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter


class _Representer(RoundTripRepresenter):
    def represent_text(self, text: str) -> object:
        """Lines go in a block, which reads well in a diff, unless something needs escaping."""
        is_block = text.endswith("\n") and text[:1].strip() and text.replace("\n", "").isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if is_block else None)


_Representer.add_representer(str, _Representer.represent_text)


def to_yaml(*documents: object) -> str:
    yaml = YAML()
    yaml.version = (1, 1)  # as Kubernetes reads it, so that `no` and `on` are quoted
    yaml.width = 1 << 20
    yaml.Representer = _Representer
    yaml.representer.ignore_aliases = lambda data: True
    text = io.StringIO()
    yaml.dump_all(documents, text)
    lines = text.getvalue().splitlines(keepends=True)
    return "".join(line for line in lines if line not in ("%YAML 1.1\n", "...\n"))[len("---\n") :]
