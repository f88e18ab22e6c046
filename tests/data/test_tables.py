import shutil

import numpy as np
import pytest

from roboc_keras.data import load, table
from tests.data.support import noise, write

IMAGES = noise(60, 4, 4)
NAMES = ["cat", "café"] * 3
LISTING = "file,label\n" + "".join(f"{row}.png,{name}\n" for row, name in enumerate(NAMES))
HEADER = ",".join(f"pixel{number}" for number in range(16))


@pytest.fixture
def listed(tmp_path):
    def save(text, encoding="utf-8"):
        for row in range(6):
            write(tmp_path / "data/images" / f"{row}.png", IMAGES[row])
        return write(tmp_path / "data/labels.csv", text.encode(encoding))

    return save


def pixel_rows(rows=range(60), before="{label},", after=""):
    lines = (before + ",".join(map(str, IMAGES[row].flat)) + after + "\n" for row in rows)
    return "".join(line.format(label=row % 3 + 1, row=row) for row, line in zip(rows, lines, strict=True))


def assert_listing(dataset):
    assert [dataset.class_names[label] for label in dataset.test.labels] == NAMES
    np.testing.assert_array_equal(dataset.test.images[..., 0], IMAGES[:6])


@pytest.mark.parametrize(
    "text",
    [
        *(LISTING.replace(",", other) for other in (",", ";", "\t", ", ")),
        *(LISTING.replace("\n", other) for other in ("\r\n", "\r", ",\n", "\n\n", "\n,\n")),
        *(title + LISTING for title in ("\ufeff", "My photos\n\n", "sep=,\n", "Exported,today\n")),
        *(
            LISTING.replace("file,label\n", header)
            for header in ("", "Image Name , Class\n", "photo,animal\n")
        ),
        LISTING.replace(".png", "").replace("file", "id"),
        *(LISTING.replace("\n", f"\n{folder}", 6) for folder in ("images/", ".\\images\\", "C:/old/images/")),
        "notes,Label,path\n" + "".join(f'"a, b",{name},{row}.png\n' for row, name in enumerate(NAMES)),
    ],
)
def test_a_list_of_files_loads_as_people_save_it(listed, text):
    assert_listing(load(listed(text), splits=["test"]))


def test_a_list_is_found_in_its_folder_or_zip_and_may_be_in_latin_1(listed, tmp_path):
    folder = listed(LISTING, "latin-1").parent
    assert_listing(load(folder, splits=["test"]))
    assert_listing(load(shutil.make_archive(tmp_path / "all", "zip", tmp_path, "data"), splits=["test"]))


def test_test_images_say_which_files_and_rows_they_are(listed, tmp_path):
    path = listed(LISTING)
    for source in (path, path.parent, shutil.make_archive(tmp_path / "all", "zip", path.parent)):
        test = load(source, splits=["test"]).matched_to(["cat", "café"], 2).test
        assert test.files == [f"images/{row}.png" for row in range(6)]
    np.savez(tmp_path / "all.npz", x=IMAGES, y=np.arange(60) % 2)
    test = load(tmp_path / "all.npz").test
    assert test.files is None and 0 < len(test) < 60
    np.testing.assert_array_equal(test.images[..., 0], IMAGES[test.rows])


def test_a_table_in_utf_16_is_refused_for_that(listed):
    with pytest.raises(ValueError, match=r"UTF-16\. Save it as UTF-8"):
        load(listed(LISTING, "utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LISTING + "9.png,cat\n", r"line 8 .*no image '9\.png'"),
        (LISTING + "other/0.png,cat\n", "no image 'other/0"),
        (LISTING.replace("0.png,cat", "0.png,"), "line 2 .*label is missing"),
        (LISTING.replace("0.png,cat", "0.png,Cat"), "'Cat' and 'cat'"),
        (LISTING.replace("0.png,cat", "0.png,cat,dog"), "line 2 .*3 cells"),
        (LISTING + "0.png,café\n", "two labels"),
        ("file,a,b\n0.png,x,y\n", "not clear which holds the labels"),
        ("file,label,split\n0.png,cat,trian\n", "'trian' is not train"),
        ("", "neither file names nor pixels"),
        (f"label,{HEADER}\n" + pixel_rows() + "1,x\n", "line 62 .*not a number"),
        (f"label,{HEADER}\n" + pixel_rows() + pixel_rows([0], "#REF!,"), "'#REF!' among labels"),
        (f"label,{HEADER},pixel16\n" + pixel_rows(after=",0"), "17 columns of pixels"),
        (pixel_rows(before="0,"), "first column is constant"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(listed, text, message):
    with pytest.raises(ValueError, match=message):
        load(listed(text), splits=["test"])


@pytest.mark.parametrize("limit", ["MAX_LINES", "MAX_LINE_CHARACTERS"])
def test_a_table_past_a_limit_is_refused(listed, monkeypatch, limit):
    monkeypatch.setattr(table, limit, 5)
    with pytest.raises(ValueError, match="over the limit"):
        load(listed(LISTING))


@pytest.mark.parametrize(
    "text",
    [
        f"label,{HEADER}\n" + pixel_rows(),
        f",{HEADER},Class\n" + pixel_rows(before="{row},", after=",{label}.0"),
        pixel_rows(),
    ],
)
def test_a_table_of_pixels_loads(tmp_path, text):
    dataset = load(write(tmp_path / "digits.csv", text.encode()), splits=["test"])
    assert (dataset.class_names, dataset.test.images.dtype) == (("1", "2", "3"), np.uint8)
    np.testing.assert_array_equal(dataset.test.images[..., 0], IMAGES)
    np.testing.assert_array_equal(dataset.test.labels, np.arange(60) % 3)


def test_a_contests_folder_holds_a_tenth_back_as_its_test_table_has_no_labels(tmp_path):
    write(tmp_path / "data/train.csv", (f"label,{HEADER}\n" + pixel_rows()).encode())
    write(tmp_path / "data/test.csv", (f"{HEADER}\n" + pixel_rows(before="")).encode())
    write(tmp_path / "data/sample_submission.csv", b"ImageId,Label\n1,0\n")
    with pytest.warns(UserWarning, match=r"Skipped a table.*test\.csv"):
        dataset = load(tmp_path / "data")
    assert (len(dataset.train) + len(dataset.test), dataset.test_source) == (60, "held-back tenth")


@pytest.mark.parametrize("place", ["{split}.csv", "{split}/metadata.csv", "labels.csv"])
def test_splits_come_from_tables_or_a_column_though_their_files_share_names(tmp_path, place):
    tables = {}
    for row, split in enumerate(["train"] * 4 + ["test"] * 2):
        write(tmp_path / "data" / split / f"{row % 4}.png", IMAGES[row])
        tables.setdefault(place.format(split=split), []).append(f"{row % 4}.png,{NAMES[row]},{split}\n")
    for name, lines in tables.items():
        write(tmp_path / "data" / name, "".join(["file,label,split\n", *lines]).encode())
    dataset = load(tmp_path / "data")
    np.testing.assert_array_equal(dataset.train.images[..., 0], IMAGES[:4])
    np.testing.assert_array_equal(dataset.test.images[..., 0], IMAGES[4:6])


def test_folders_that_a_table_contradicts_are_not_taken_for_classes(tmp_path):
    for row in range(6):
        write(tmp_path / "data" / f"patient{row // 3}" / f"{row}.png", IMAGES[row])
    path = write(tmp_path / "data/labels.csv", LISTING.encode())
    with pytest.raises(ValueError, match="are different classes"):
        load(path.parent)
    assert_listing(load(path, splits=["test"]))
