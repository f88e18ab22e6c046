import json
from pathlib import Path

import pytest

from roboc_keras import files


def test_a_table_that_is_open_in_a_spreadsheet_loses_no_row(tmp_path, monkeypatch):
    path, rows, replace = tmp_path / "history.csv", [{"epoch": epoch} for epoch in range(3)], Path.replace

    def as_on_windows(source, target):
        if target == path:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    files.write_csv(path, rows[:1])
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="open in another program"):
        patch.setattr(Path, "replace", as_on_windows)
        files.write_csv(path, rows[:2])
    assert (tmp_path / "history.latest.csv").read_text().split() == ["epoch", "0", "1"]
    files.write_csv(path, rows)
    assert list(tmp_path.iterdir()) == [path] and path.read_text().split() == ["epoch", "0", "1", "2"]


def test_a_path_in_latin_1_survives_json(tmp_path):
    content = {"dataset": "é/caf\udce9"}
    files.write_json(tmp_path / "config.json", content)
    assert json.loads((tmp_path / "config.json").read_text(encoding="utf-8")) == content
