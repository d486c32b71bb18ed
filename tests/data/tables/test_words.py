import gzip

import pytest

from pyrobnn.data.tables import words
from pyrobnn.errors import DataError, SettingError
from pyrobnn.study.datasets import Data, load_split


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sst2").mkdir()
    files = {
        "train": "a good , good film\t1\na bad film\t0\n",
        "dev": "dull film\t0\n",
        "test": "dull dull\t0\na good a good a\t1\n",
    }
    for stem, text in files.items():
        (tmp_path / f"sst2/{stem}.tsv.gz").write_bytes(gzip.compress(text.encode()))
    return tmp_path


def test_raw_and_pretokenised_text_give_the_same_words():
    expected = ["it", "s", "café", "wo", "n't", "re", "open"]
    assert words.words("It’s Cafe\u0301, won't re-open.") == expected
    assert words.words("it 's café , wo n't re open") == expected


def test_only_training_sentences_make_the_vocabulary(folder):
    split = load_split(Data(source="sst2", ood=["python-docs"]), 0, folder)
    assert split.preprocessing.columns[0].categories == ("a", "film", "good")
    assert split.sizes == {"vocabulary_size": 5, "max_tokens": 4, "out_features": 2}
    inputs = split.preprocessing.inputs
    assert inputs(split.valid[0]).tolist() == [[1, 3, 0, 0]]
    assert inputs(split.test[0]).tolist() == [[1, 1, 0, 0], [2, 4, 2, 4]]
    assert split.preprocessing.observed(split.test[1]).tolist() == [0, 1]
    assert len(inputs(split.ood["python-docs"])) > 300


def test_a_file_of_texts_with_a_gap_and_another_as_the_ood_set(tmp_path):
    (tmp_path / "own.csv").write_text("note,y\n" + "so fine,1\nso so,2.5\n,3\n" * 4)
    (tmp_path / "other.csv").write_text("id,Note\n1,Fine and so on\n2,?!\n")
    keys = {"target": "y", "text": "note", "missing": "fill", "ood": [str(tmp_path / "other.csv")]}
    split = load_split(Data(source=str(tmp_path / "own.csv"), max_tokens=3, **keys), 0)
    inputs, x = split.preprocessing.inputs, split.train[0]
    assert inputs(split.ood["other"]).tolist() == [[3, 1, 2], [1, 0, 0]]
    assert inputs(x[x["note"].isna()])[0].tolist() == [1, 0, 0]


def test_mistakes_are_named(folder):
    for options, message in [
        ({"source": "sst2", "valid_fraction": 0.1}, "does not apply"),
        ({"source": "diabetes", "max_tokens": 5}, "does not apply"),
        ({"source": "diabetes", "ood": ["python-docs"]}, "is text"),
    ]:
        with pytest.raises(SettingError, match=message):
            Data(**options)
    (folder / "sst2/dev.tsv.gz").write_bytes(gzip.compress(b"sentence\tlabel\nfine\t1\n"))
    with pytest.raises(DataError, match=r"dev.tsv.gz must be a text, a tab"):
        load_split(Data(source="sst2"), 0, folder)


def test_sst2_has_its_known_sizes(data_dir):
    split = load_split(Data(source="sst2"), 0, data_dir)
    assert [len(y) for _, y in (split.train, split.valid, split.test)] == [6920, 872, 1821]
