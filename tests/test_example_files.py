"""Users' image directories and tables, and the named datasets in their own formats."""

import gzip
import pickle
import struct

import numpy as np
import pytest
import scipy.io
import torchvision
from PIL import ExifTags, Image

from examples import image_files
from examples.settings import InputError
from examples.text_files import read_texts

read_images = image_files.read_images.__wrapped__
PIXELS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
LABELS = [0, 1, 2, 3, 4, 5]


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def test_a_directory_with_mixed_formats_and_hidden_files(tmp_path):
    images = {
        "1.PNG": Image.new("L", (5, 9), 100),
        "2.png": Image.new("RGBA", (40, 30), (0, 0, 0, 0)),
        "3.JPEG": Image.new("CMYK", (8, 8), (0, 0, 0, 255)),
        "4.png": Image.fromarray(np.full((8, 8), 50 * 256, np.uint16)),
        "more/5.bmp": Image.new("RGB", (8, 8), (7, 7, 7)).quantize(),
    }
    for name, image in images.items():
        save_image(tmp_path / "Train/b" / name, image)
    for name in ("Train/a/1.png", "val/b/1.png", "Train/.cache/1.png", "Train/__MACOSX/1.png"):
        save_image(tmp_path / name, Image.new("RGB", (8, 8)))
    for non_image in ("Train/.DS_Store", "Train/a/._1.png", "Train/a/Thumbs.db", "Train/notes.txt"):
        (tmp_path / non_image).write_text("not an image")
    data = read_images("folder", str(tmp_path), 8)
    assert data.classes == ["a", "b"]
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0] + [1] * 5, [1])
    assert data.train.inputs.mean((1, 2, 3)).tolist() == [0, 100, 255, 0, 50, 7]


def test_without_a_test_directory_a_fifth_is_held_out(tmp_path):
    for n in range(10):
        save_image(tmp_path / f"{n % 2}/{n}.png", Image.new("L", (8, 8), n))
    data = read_images("folder", str(tmp_path), 8)
    train, test = (set(split.inputs[:, 0, 0, 0].tolist()) for split in (data.train, data.test))
    assert (len(test), train ^ test) == (2, set(range(10)))


def test_an_invalid_directory_raises(tmp_path):
    with pytest.raises(InputError, match="directory for each class"):
        read_images("folder", str(tmp_path), 8)
    save_image(tmp_path / "a/fine.png", Image.new("L", (8, 8)))
    with pytest.raises(InputError, match="--image-size"):
        read_images("folder", str(tmp_path), 100_000)
    (tmp_path / "a/broken.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        read_images("folder", str(tmp_path), 8)


def write_tree(root, *directories):
    """Write five images into each directory. Their pixels are the directory's position."""
    for position, directory in enumerate(directories):
        for index in range(5):
            save_image(root / directory / f"{index}.png", Image.new("L", (8, 8), position))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("train", "testing"),
        ("training_set", "test_set"),
        ("seg_train", "seg_test"),
        ("TRAIN", "Validation"),
        ("train", "dev"),
    ],
)
def test_split_directories_are_recognised_by_name(tmp_path, train, test):
    write_tree(tmp_path, f"{train}/bus", f"{train}/train", f"{test}/bus", f"{test}/train")
    data = read_images("folder", str(tmp_path), 8)
    assert data.classes == ["bus", "train"]
    assert data.train.inputs[:, 0, 0, 0].tolist() == data.train.labels.tolist() == [0] * 5 + [1] * 5
    assert data.test.inputs[:, 0, 0, 0].tolist() == [2] * 5 + [3] * 5


@pytest.mark.parametrize("subdirectory", ["", "/images"])
def test_a_class_can_be_named_train(tmp_path, monkeypatch, subdirectory):
    write_tree(tmp_path, *(name + subdirectory for name in ("bus", "car", "train")))
    monkeypatch.chdir(tmp_path)
    data = read_images("folder", ".", 8)
    assert data.classes == ["bus", "car", "train"]
    assert (len(data.train.labels), len(data.test.labels)) == (12, 3)


def test_an_unlabelled_test_directory_is_reported_and_not_used(tmp_path, caplog):
    write_tree(tmp_path, "train/cat", "train/dog", "test")
    data = read_images("folder", str(tmp_path), 8)
    assert (data.classes, len(data.train.labels), len(data.test.labels)) == (["cat", "dog"], 8, 2)
    assert "Not using the images in test" in caplog.text


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train", "test"], "named like splits"),
        (["train/steam", "train/diesel", "bus/city"], "could be the training split"),
        (["a_train/cat", "a_train/dog", "b_train/cat", "b_train/dog"], "could both be"),
        (["train/cat", "train/dog", "test/cats"], "without training images"),
    ],
)
def test_an_ambiguous_layout_raises(tmp_path, directories, message):
    write_tree(tmp_path, *directories)
    with pytest.raises(InputError, match=message):
        read_images("folder", str(tmp_path), 8)


@pytest.mark.parametrize(
    ("suffix", "value", "expected"),
    [
        ("tif", np.float32(0.4), 102),
        ("tif", np.float32(200), 200),
        ("tif", np.int32(200), 200),
        ("pgm", np.uint16(50 * 256), 50),
        ("tif", np.float32(-0.5), None),
        ("tif", np.float32("nan"), None),
        ("tif", np.int32(3000), None),
    ],
)
def test_high_bit_depths_are_scaled_or_raise(tmp_path, suffix, value, expected):
    save_image(tmp_path / f"a/scan.{suffix}", Image.fromarray(np.full((8, 8), value)))
    if expected is None:
        with pytest.raises(InputError, match=r"scan\.tif: its values span"):
            read_images("folder", str(tmp_path), 8)
    else:
        assert read_images("folder", str(tmp_path), 8).test.inputs.mean() == expected


def test_a_large_photo_is_rotated_by_its_exif_orientation(tmp_path):
    photo, exif = Image.new("L", (400, 400)), Image.Exif()
    photo.paste(255, (0, 0, 200, 400))
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "a").mkdir()
    photo.save(tmp_path / "a/photo.jpg", exif=exif)
    (pixels,) = read_images("folder", str(tmp_path), 8).test.inputs
    assert pixels[:3].min() > 240 > 15 > pixels[5:].max()


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_files(tmp_path, name):
    grey = PIXELS[:, :28, :28, :1]
    for part in ("train", "t10k"):
        for stem, content in (
            ("images-idx3", struct.pack(">4i", 0x803, 6, 28, 28) + grey.tobytes()),
            ("labels-idx1", struct.pack(">2i", 0x801, 6) + bytes(LABELS)),
        ):
            (tmp_path / f"{part}-{stem}-ubyte.gz").write_bytes(gzip.compress(content))
    data = read_images(name, str(tmp_path), 32)
    assert (data.train.inputs == grey).all()
    assert data.test.labels.tolist() == LABELS


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_through_torchvision(tmp_path, monkeypatch, name):
    dataset_class = getattr(torchvision.datasets, name.upper())
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    directory = tmp_path / dataset_class.base_folder
    directory.mkdir()
    batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(6, -1)}
    batch["labels" if name == "cifar10" else "fine_labels"] = LABELS
    for file, _ in dataset_class.train_list + dataset_class.test_list:
        (directory / file).write_bytes(pickle.dumps(batch))
    (directory / dataset_class.meta["filename"]).write_bytes(
        pickle.dumps({dataset_class.meta["key"]: list("abcdef")})
    )
    data = read_images(name, str(tmp_path), 32)
    assert (data.test.inputs == PIXELS).all()
    assert data.train.labels.tolist() == LABELS * len(dataset_class.train_list)
    assert data.classes == list("abcdef")


def test_svhn_with_its_extra_split(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda _: True)
    monkeypatch.setattr(torchvision.datasets.SVHN, "download", lambda _: None)
    content = {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.array([[10, 1, 2, 3, 4, 5]]).T}
    for part in ("train", "extra", "test"):
        scipy.io.savemat(tmp_path / f"{part}_32x32.mat", content)
    data = read_images("svhn", str(tmp_path), 32)
    assert (data.train.inputs[6:] == PIXELS).all()
    assert data.train.labels.tolist() == LABELS * 2


def read_table(tmp_path, content, *columns):
    for name in ("train.csv", "dev.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = read_texts.__wrapped__(str(tmp_path), *(columns or (None, None)))
    return [(text, data.classes[label]) for text, label in zip(*data.train, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"good, ""very""",pos\nNA,neg\nnaïve,pos\n',
        '\ufeffText;LABEL\r\n"good, ""very""";pos\r\nNA;neg\r\nnaïve;Pos',
        'sentence\tlabel\ngood, "very" \tpos\n\n\t\nNA\tneg\nnaïve\tpos\n\n',
        'Title,,\n\n"id", "Label", "Text",\n1, pos, "good, ""very""",\n2,neg,NA\n3,pos,naïve,',
        'sep=|\ntext|class\rgood, "very"|pos\rtext|class\rNA|neg\rnaïve|pos\r',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read_table(tmp_path, content) == [
        ('good, "very"', "pos"),
        ("NA", "neg"),
        ("naïve", "pos"),
    ]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\tlabel\n"open\t1\n"a" b\t0\n15"\t1\n', ['"open', '"a" b', '15"']),
        ('text\tlabel\n"a ""b"""\t1\n"c"\t"0"\n', ['a "b"', "c"]),
        ('text\tlabel\n"a\nb"\t1\n"c\td"\t0\n', ["a\nb", "c\td"]),
        ('label,text\n1,"a\nb, c"\n0,"d,1\n\ne"\n', ["a\nb, c", "d,1\n\ne"]),
    ],
)
def test_quotes_in_a_table_lose_no_row(tmp_path, content, texts):
    assert [text for text, _ in read_table(tmp_path, content)] == texts


@pytest.mark.parametrize("header", ["text,labels,id", "text,label,category"])
def test_plus_and_minus_are_labels(tmp_path, header):
    assert read_table(tmp_path, f"{header}\na,+,1\nb,-,2\n") == [("a", "+"), ("b", "-")]


@pytest.mark.parametrize(
    ("name", "content", "test_count"),
    [
        ("valid.csv", "text,label\na,1\n", 1),
        ("Testing.TSV", "text\tlabel\na\t1\n", 1),
        ("reviews_val.csv", "text,label\na,1\n", 1),
        ("test.csv", "id,text\n1,a\n", 2),
        ("test.csv", "text,label\na,\n", 2),
        ("test.csv", "text,label\na,-1\n", 2),
    ],
)
def test_a_held_out_table_is_used_if_it_has_labels(tmp_path, caplog, name, content, test_count):
    (tmp_path / "training.csv").write_text("text,label\n" + "a,0\nb,1\n" * 5)
    (tmp_path / name).write_text(content)
    assert len(read_texts(str(tmp_path), None, None).test.labels) == test_count
    assert ("Holding out a fifth" in caplog.text) == (test_count == 2)


def test_a_class_has_one_spelling(tmp_path):
    rows = read_table(tmp_path, "text,label\na,1\nb,1.0\nc,Caf\u00e9\nd,cafe\u0301\ne,10\n")
    assert [label for _, label in rows] == ["1", "1", "café", "café", "10"]


def test_a_row_of_totals_is_not_a_class(tmp_path):
    (tmp_path / "one.csv").write_text("text,label\na,1\nb,1\nc,0\nd,0\nTotal,2\n")
    with pytest.raises(InputError, match=r"only once.*Total"):
        read_texts(str(tmp_path / "one.csv"), None, None)


def test_named_columns_and_long_cells_of_several_lines(tmp_path):
    text = "a\nb" * 100_000
    assert read_table(tmp_path, f'Body,Stars\n"{text}",5\n', "body", "STARS") == [(text, "5")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nx,y\n", "--text-column"),
        ("", "no header"),
        ("text,label\n,1\n", "text column .* is empty"),
        ("text,label\nfine,#N/A\nfine,1\n", "row 2: no label"),
        ("text,label\n", "no rows"),
        ("text,label\nfine,1\ngood, very,1\n", "row 3: more cells"),
        ("text,label\nfine,1\nunlabelled,\n", "row 3: no label"),
        ('text,label\n"open,1\nnext,0\n', "stray quote.*row 1"),
        ('text,label\n"a, b",1\nc,0\n"open,1\nd,0\n15",1\n', "row 4: a stray quote"),
        ('label,text\n1,a\n0,"open\n1,b\n0,"c"\n', "row 3: a stray quote"),
        ("text,label\nfine,1\nfrom R,NA\n", "row 3: no label"),
        ("text,label\nfine,1\ndash,-\n", "row 3: no label"),
        ("text,label\nfine,\n", "no labels"),
        ("category,review,sentiment\ntoys,fine,1\n", "category, sentiment. .*--label-column"),
        ("review,content,label\n7,fine,1\n", "review, content. .*--text-column"),
        ("text,label\nnaïve,1\n".encode("cp1252"), "UTF-8"),
        ("text,label\nfine,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_invalid_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_table(tmp_path, content)
