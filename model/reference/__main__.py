from pathlib import Path

from ikun.model.reference import generated

for path, text in generated().items():
    Path(path).write_text(text, encoding="utf-8", newline="\n")
