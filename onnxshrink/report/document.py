"""A report as a file: saving it as JSON or as a page, and loading it again."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from onnxshrink.report.record import FORMAT_VERSION, RunRecord
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.files import staged


@dataclass(frozen=True)
class Report(RunRecord):
    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a JSON report that this version or an earlier one has saved."""
        try:
            data = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is no JSON: {error}. Give a .json report.") from error
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise UsageError(f"{path} has no format_version. Give a file that --report wrote.")
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has the newer format {version}. Upgrade onnxshrink.")
        try:
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UsageError(
                f"{path} is no whole report: {'.'.join(map(str, fault['loc']))}: {fault['msg']}. "
                "Give a file that --report wrote."
            ) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write ``FILE.json`` or ``FILE.html`` atomically."""
        from onnxshrink.report.page import render_page

        path = Path(path)
        check_report_path(path)
        as_json = path.suffix.lower() == ".json"
        text = self.to_json() if as_json else render_page(self)
        with staged(path) as scratch:
            scratch.write_text(text, encoding="utf-8")


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise UsageError(f"Cannot tell the format of the report {path}. End it in .json or .html.")
