"""Files of data as people save them."""

import csv
import io
import json

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from pytest_alma import UsageError
from pytest_alma.tasks import kinds, media, tensors, texts
from pytest_alma.tasks.sources import Source

SAID = ["A fine film, and a short one", 'She said "no"; then she left', "#1 of the year by far", "'tis a café no more"]
ROWS = [(str(number), text, "good") for number, text in enumerate(SAID, start=7)]
HEADER = ("id", "Comment", "label")


def table(*rows, separator=","):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator="\n").writerows(rows)
    return stream.getvalue()


FILES = {
    "clean.csv": table(HEADER, *ROWS),
    "semicolons.csv": table(HEADER, *ROWS, separator=";"),
    "excel.csv": "\ufeffsep=;\r\n" + table(HEADER, *ROWS, separator=";").replace("\n", "\r\n"),
    "tabs.TSV": table(HEADER, *ROWS, separator="\t"),
    "title.csv": "Reviews of films, 2024\nExported today\n\n" + table(HEADER, *ROWS),
    "padded title.csv": table(("Reviews of films", "", ""), ("", "", ""), HEADER, *ROWS),
    "empty rows.csv": table(HEADER, *ROWS[:2]) + "\n,,\n  \n" + table(*ROWS[2:]) + "\n\n",
    "joined.csv": table(HEADER, *ROWS[:2], HEADER, *ROWS[2:]),
    "no header.csv": table(*ROWS),
    "one column [1].csv": table(["Reviews of films"], ["text"], *([text] for text in SAID)),
    "lines.txt": "\ufeff" + "\r\n\r\n".join(f" {text}" for text in SAID),
    "records.jsonl": "\ufeff" + "\n\n".join(json.dumps({"id": 1, "url": "a b c d", "text": text}) for text in SAID),
    "strings.jsonl": "\n".join(map(json.dumps, SAID)),
    "list.json": json.dumps([{"comment": text, "label": "good"} for text in SAID], indent=2),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_texts(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert texts.read(tmp_path / name, ()).samples == SAID


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", FILES["clean.csv"].encode("cp1252"), "line 5 has another encoding"),
        ("a.txt", "hello".encode("utf-16-le"), "zero bytes"),
        ("a.csv", FILES["clean.csv"] + "11,an unquoted, comma,good\n" + table(*ROWS), "different numbers of cells"),
        ("a.csv", "text\none, two\nthree\nfour, five, six\n", "different numbers of cells"),
        ("a.csv", table(("q", "a"), *zip(SAID, SAID, strict=True)), "several columns of text: 'q', 'a'"),
        ("a.csv", "1,2\n3,4\n", "holds no texts"),
        ("a.csv", "day,label\n2024-01-10,good\n2024-01-11,bad\n", "no texts of several words. If 'label'"),
        ("a.jsonl", '{"text": "a"}\n{"text": b}\n', "line 2"),
        ("a.xlsx", b"PK", "Save its texts as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=message):
        texts.read(tmp_path / name, ())


def test_columns_are_named_or_numbered_and_two_make_pairs(tmp_path):
    (file := tmp_path / "a.csv").write_text(FILES["title.csv"], encoding="utf-8")
    assert texts.read(file, ["comment", "3"]).samples == [(text, "good") for text in SAID]
    with pytest.raises(UsageError, match=r"no column 'body'\. It has 'id', 'Comment', 'label'"):
        texts.read(file, ["body"])


def medium(kind):
    return kind(Source("", kinds.OTHER, torch.nn.Identity), 1)


def test_the_order_and_the_copies_of_samples_do_not_matter(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(SAID), encoding="utf-8")
    (tmp_path / "b.txt").write_text("\n".join(SAID[::-1] * 2), encoding="utf-8")
    assert medium(media.Text).read(tmp_path / "a.txt", ()) == medium(media.Text).read(tmp_path / "b.txt", ())


def test_a_folder_of_images_as_a_phone_and_a_file_manager_leave_it(tmp_path):
    (tmp_path / "cats").mkdir()
    sideways = Image.Exif()
    sideways[0x0112] = 6
    for name in ("cats/A.JPG", "copy.jpg"):
        Image.new("L", (6, 4)).save(tmp_path / name, exif=sideways)
    for name in (".DS_Store", "._A.JPG", "Thumbs.db", "labels.csv"):
        (tmp_path / name).write_text("no image")
    images = medium(media.Images)
    ((image,),) = images.call(images.read(tmp_path, ())).args
    assert (image.size, image.mode) == ((4, 6), "RGB")
    (tmp_path / "cut.png").write_text("no image")
    with pytest.raises(UsageError, match=r"cut\.png cannot be read"):
        images.call(images.read(tmp_path, ()))


def test_sound_becomes_one_channel_at_the_models_rate(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100) / 2
    soundfile.write(tmp_path / "a.flac", np.stack([tone, tone], 1), 44_100)
    sound = medium(media.Sound)
    ((heard,),) = sound.call(sound.read(tmp_path, ())).args
    assert (heard.shape, np.abs(np.fft.rfft(heard)).argmax()) == ((16_000,), 440)


def test_saved_rows_are_cut_into_batches_and_saved_code_is_refused(tmp_path):
    rows = torch.arange(10.0).view(5, 2)
    torch.save({"x": rows}, tmp_path / "rows.pt")
    np.savez(tmp_path / "rows.npz", rows.double().numpy())
    torch.testing.assert_close(tensors.read(tmp_path / "rows.pt", 2), [{"x": rows[:2]}, {"x": rows[2:4]}])
    torch.testing.assert_close(tensors.read(tmp_path / "rows.npz", 8), [rows])
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    with pytest.raises(UsageError, match="other objects than tensors"):
        tensors.read(tmp_path / "model.pt", 1)
