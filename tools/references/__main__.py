from pathlib import Path

from tools.references.pages import generated_files

for path, text in generated_files().items():
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    print(f"Wrote {path}")
