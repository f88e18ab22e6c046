import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from roboc_keras import files
from roboc_keras.recipes import Settings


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


def test_digests_are_those_that_stored_runs_and_reports_hold():
    array = np.arange(6, dtype=np.uint8).reshape(2, 3)
    expected = hashlib.sha256(b"uint8(3, 2)" + array.T.tobytes() + b"'text'raw").hexdigest()[:32]
    assert files.digest(array.T, "text", b"raw") == files.digest(array.T, iter(["text", b"raw"])) == expected


def test_settings_are_read_back_with_their_types(tmp_path):
    def read(version=1, **changes):
        files.write_json(path, {"format_version": version, "settings": stored["settings"] | changes})
        return files.read_json(path, 2, lambda content: files.typed(content["settings"], Settings))

    path = tmp_path / "config.json"
    stored = json.loads((Path(__file__).parent / "stored/run_v1/run/config.json").read_bytes())
    settings = read(dataset="caf\udce9", image_size=[4, 5], preprocess=[0, 255])
    assert (settings.dataset, settings.image_size, settings.preprocess) == ("caf\udce9", (4, 5), (0, 255))
    for changes in ({"epochs": "3"}, {"epochs": 0}, {"augmemt": True}):
        with pytest.raises(ValueError, match=f"damaged.*{min(changes)}"):
            read(**changes)
    with pytest.raises(ValueError, match="Upgrade"):
        read(version=3)
