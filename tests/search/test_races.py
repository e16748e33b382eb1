"""Two commands on one index. Each test runs the second at an exact moment of the first."""

from pathlib import Path

import pytest
import torch

from tbps import Index, UserError, forget, load_model
from tbps.search.indexing import models as index_models
from tbps.search.indexing import updating
from tbps.search.stores.postgres import Database, blocks
from tbps.search.stores.postgres.database import Connection
from tests.search.test_stores import filled, place, server, url, write_camera  # noqa: F401

# ruff: noqa: F811  the fixtures are imported


@pytest.fixture
def built(place, trained):
    write_camera("clips", 6)
    return Index.build("clips", place, load_model(trained("cmpm")))


@pytest.fixture
def change_model(place, trained):
    """Gives the index a model that ranks the other way round, with vectors of the same length."""

    def run():
        other = load_model(trained("cmpm"))
        with torch.no_grad():
            for weights in other.model.text_projection.parameters():
                weights.neg_()
        return Index.build("clips", place, other, new_model=True)

    return run


def ranking(index):
    return [match.number for match in index.search("a red jacket", 20)]


def test_an_update_that_waited_for_another_keeps_what_that_one_added(place, built, before):
    def add_a_camera():
        write_camera("clips/yard", 2)
        assert len(Index.build("clips", place, built.model)) == 8

    before(type(built.store), "changing", add_a_camera)
    assert len(Index.build("clips", place, built.model)) == 8


def test_an_update_lists_its_files_before_it_takes_the_lock(place, built, before):
    events = []
    before(updating, "Listing", lambda: events.append("listed"))
    before(type(built.store), "changing", lambda: events.append("locked"))
    Index.build("clips", place, built.model)
    assert events == ["listed", "locked"]  # or `forget` would wait for a slow drive


def test_a_new_model_that_comes_while_the_old_one_loads_is_taken_up(place, built, change_model, monkeypatch):
    original = index_models.load_recorded
    old_ranking = ranking(built)

    def overtaken(*arguments, **options):
        monkeypatch.setattr(index_models, "load_recorded", original)
        model = original(*arguments, **options)
        change_model()
        return model

    monkeypatch.setattr(index_models, "load_recorded", overtaken)
    assert ranking(Index(place)) == old_ranking[::-1]


def test_a_new_model_is_not_cached_as_the_old_ones_text_half(place, built, change_model, before, monkeypatch):
    exports = []

    def export(whole, record, _):
        exports.append(whole.record().is_same_as(record))

    monkeypatch.setenv("TBPS_CACHE", str(Path("cache").resolve()))
    monkeypatch.setattr(index_models, "LARGE_BYTES", 0)
    monkeypatch.setattr("tbps.inference.export_onnx.write_text_half", export)
    before(index_models, "cache_entry", change_model)
    assert ranking(Index(place, lazily=True)) == ranking(built) and not exports
    Index(place, lazily=True)
    assert exports == [True]


def test_a_search_outlasts_a_change_to_a_model_with_fewer_features(place, trained, before):
    write_camera("clips", 6)
    index = Index.build("clips", place, load_model(trained("nafs")))
    before(index.store, "features", lambda: Index.build("clips", place, load_model(trained("cmpm")), new_model=True))
    assert ranking(index) == ranking(Index(place))


def test_an_index_that_is_made_while_a_second_command_looks_for_it_is_updated(trained, before):
    write_camera("clips", 2)
    model = load_model(trained("cmpm"))
    before(Path, "glob", lambda: Index.build("clips", "index", model), lambda path, *_: path.name == "index")
    assert len(Index.build("clips", "index", model)) == 2


@pytest.mark.database
def test_an_index_that_is_made_while_a_reader_looks_for_it_is_not_there_yet(url, monkeypatch):
    original = Connection.value

    def overtaken(connection, query, *values):
        if "header" in query:
            monkeypatch.setattr(Connection, "value", original)
            connection.value("SELECT 1")  # fixes the snapshot
            filled(url, 4)
        return original(connection, query, *values)

    monkeypatch.setattr(Connection, "value", overtaken)
    assert not Database(url).has_index()
    assert Database(url).has_index()


@pytest.mark.database
@pytest.mark.parametrize("place", ["postgres"], indirect=True)
def test_a_folder_that_is_added_just_before_a_new_model_is_encoded_too(place, built, change_model, before):
    write_camera("yard", 2)
    before(type(built.store), "replace_features", lambda: Index.build("yard", place, built.model))
    assert len(change_model()) == 8


@pytest.mark.database
def test_a_sample_outlasts_the_drop_of_every_block(url, before, monkeypatch):
    def forget_all():
        with pytest.raises(UserError, match="older transaction"):  # it has dropped the blocks, and waits for the sample
            forget(url, before="1d", yes=True)

    store, _ = filled(url, 20)
    monkeypatch.setattr(blocks, "PATIENCE_SECONDS", 0)
    before(Connection, "run", forget_all, lambda _, query, *values: query.startswith("SELECT min(number), max"))
    assert not store.sample(10).any()
