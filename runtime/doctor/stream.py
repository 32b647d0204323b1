"""For the editor: runs the doctor, and prints a line of JSON before each step and at the end."""

import json
import sys

from ikun.model.errors import GraphError
from ikun.runtime.doctor.examine import examine
from ikun.runtime.doctor.report import Report


def _send(report: Report, doing: str) -> None:
    state = {"done": report.done, "total": report.total, "text": report.as_text(), "verdict": report.verdict}
    print(json.dumps(state | {"doing": doing}), flush=True)


def main(on: str | None = None, *cases: str) -> int:
    try:
        report = examine(on or None, cases, _send)
    except GraphError as error:
        report = Report(missing=str(error))
    _send(report, "")
    return int(not report.passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
