"""A study refuses an `--out` in which it would overwrite a user's file."""

import contextlib
import sqlite3

import pytest
from etils import epath
from tiny import read_file_contents

from sae_jax.control.judges.verdicts import CachedJudge
from sae_jax.errors import UserError
from sae_jax.runtime.runs import open_run


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("layer_scan", "figure_1.svg"),
        ("layer_scan", "figure_12.svg"),
        ("causal_test", "figure_2.svg"),
        ("attribute", "picked_on/seen_rows.json"),
        ("find", "picked_on/seen_rows.json"),
        ("cross_lingual", "picked_on/seen_rows.json"),
        ("language_study", "cross_lingual/results.json"),
        ("language_study", "causal_test/figure_1.svg"),
    ],
)
def test_existing_output_file_is_refused(tmp_path, command, name):
    output_directory = tmp_path / "run[1]"
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("user content")
    with (
        pytest.raises(UserError, match=f"already holds {name.partition('/')[0]}"),
        open_run(output_directory, command),
    ):
        pass
    assert read_file_contents(output_directory) == {output_directory / name: b"user content"}


@pytest.mark.parametrize(("command", "name"), [("layer_scan", "figure_final.svg"), ("find", "figure_1.svg")])
def test_unrelated_file_is_accepted(tmp_path, command, name):
    (tmp_path / name).write_text("user content")
    with open_run(tmp_path, command) as run:
        assert run.stored_config is None


@pytest.mark.parametrize("is_database", [False, True])
def test_foreign_verdicts_file_is_refused_and_unchanged(tmp_path, is_database):
    if is_database:
        with contextlib.closing(sqlite3.connect(tmp_path / "verdicts.sqlite")) as database:
            database.execute("create table notes (text)")
    else:
        (tmp_path / "verdicts.sqlite").write_text("user content")
    expected_files = read_file_contents(tmp_path)
    with pytest.raises(UserError, match=r"already holds verdicts\.sqlite"):
        CachedJudge(None, epath.Path(tmp_path))
    assert read_file_contents(tmp_path) == expected_files
