"""Storing, finding and migrating head profiles.

The files in ``fixtures/`` were written by release 0.1.0.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ata_integrations import HeadProfile, LocalModel, Steering
from ata_integrations.errors import ProfileError
from ata_integrations.steering import profile as profile_module
from ata_integrations.steering.profile import SHIPPED_DIRECTORY, WeightSignature, get_profile_path
from tests.backends.models import create_llm, merge_low_rank_update
from tests.prompts import PARALLEL, generate_answer
from tests.steering.fixed_model import create_fixed_model
from tests.tiny import make_model

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
TINY_FORMAT_1 = FIXTURE_DIRECTORY / "tiny_format_1.json"
SMOLLM2_FORMAT_1 = FIXTURE_DIRECTORY / "smollm2_135m_format_1.json"
SIGNATURE = WeightSignature("abc", (0.5,), embedding_fingerprint="def", value_digest="")
HEAD = {"layer": 1, "head": 2, "score": 0.5}
PROFILE = HeadProfile(model="módel", fingerprint="abc", magnitudes=[0.5], heads=[HEAD])
PROFILE_JSON = PROFILE.model_dump_json()


@pytest.fixture(autouse=True)
def _isolate_profile_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ATA_HOME", str(tmp_path / "home"))


@pytest.fixture
def stored_format_1_path():
    path = get_profile_path(json.loads(TINY_FORMAT_1.read_bytes())["fingerprint"])
    path.parent.mkdir(parents=True)
    return shutil.copy(TINY_FORMAT_1, path)


def get_content(profile):
    return profile.model, profile.heads, profile.check


def test_profile_round_trips_with_format_version(tmp_path):
    path = PROFILE.save(tmp_path / "new" / "profile.json")
    assert json.loads(path.read_bytes())["format"] == 2
    assert HeadProfile.load(path) == Steering(profile=path).profile == PROFILE


def test_user_profile_overrides_shipped_profile(tmp_path, monkeypatch):
    monkeypatch.setattr(profile_module, "SHIPPED_DIRECTORY", tmp_path)
    assert HeadProfile.find(SIGNATURE) is None
    PROFILE.model_copy(update={"model": "shipped"}).save(tmp_path / "abc.json")
    assert HeadProfile.find(SIGNATURE).model == "shipped"
    HeadProfile(format=1, model="format 1", fingerprint="def", heads=[]).save()
    assert HeadProfile.find(SIGNATURE).model == "format 1"
    assert PROFILE.save() == tmp_path / "home" / "profiles" / "abc.json"
    assert HeadProfile.find(SIGNATURE) == PROFILE


def test_stored_profile_is_not_found_for_rescaled_weights():
    PROFILE.save()
    assert HeadProfile.find(replace(SIGNATURE, magnitudes=(0.6,))) is None


@pytest.mark.parametrize("path", [TINY_FORMAT_1, SMOLLM2_FORMAT_1], ids=lambda path: path.stem)
def test_format_1_profile_round_trips_unchanged(tmp_path, path):
    assert HeadProfile.load(path).save(tmp_path / "copy.json").read_text() == path.read_text()


def test_format_1_profile_applies_to_its_model_with_note(stored_format_1_path):
    llm = create_llm(create_fixed_model())
    assert llm.engine.profile == HeadProfile.load(stored_format_1_path)
    report = generate_answer(llm, PARALLEL, steering="sequential").report
    assert report["mode"] == "sequential" and "migrate_profile" in report["notes"][-1]


def test_format_1_profile_is_rejected_for_other_embeddings(tmp_path):
    llm, path = create_llm(make_model()), shutil.copy(TINY_FORMAT_1, tmp_path / "profile.json")
    with pytest.raises(ProfileError, match="other weights"):
        generate_answer(llm, PARALLEL, steering=Steering(mode="sequential", profile=path))
    with pytest.raises(ProfileError, match="other weights"):
        llm.migrate_profile(path)
    assert path.read_text() == TINY_FORMAT_1.read_text()


@pytest.mark.parametrize("is_stored", [True, False])
def test_migration_keeps_content_and_rejects_edited_weights(stored_format_1_path, is_stored):
    llm = create_llm(create_fixed_model())
    expected = generate_answer(llm, PARALLEL, steering="sequential").text
    profile = llm.migrate_profile(None if is_stored else stored_format_1_path)
    assert stored_format_1_path.exists() != is_stored
    assert profile.format == 2 and llm.engine.profile == profile
    assert get_content(profile) == get_content(HeadProfile.load(TINY_FORMAT_1))
    assert generate_answer(llm, PARALLEL, steering="sequential").text == expected
    edited_llm = create_llm(merge_low_rank_update(create_fixed_model()))
    assert edited_llm.engine.profile is None
    with pytest.raises(ProfileError, match="other weights"):
        generate_answer(edited_llm, PARALLEL, steering=Steering(mode="sequential", profile=profile))


def test_migration_without_stored_profile_raises():
    with pytest.raises(ProfileError, match="No head profile is stored"):
        create_llm(make_model()).migrate_profile()


def test_shipped_profiles_have_format_2():
    profiles = {path.stem: HeadProfile.load(path) for path in SHIPPED_DIRECTORY.iterdir()}
    assert len(profiles) == 3
    for name, profile in profiles.items():
        assert (profile.format, profile.fingerprint) == (2, name) and profile.magnitudes


@pytest.mark.slow
def test_shipped_profile_equals_migrated_format_1_profile():
    format_1_profile = HeadProfile.load(SMOLLM2_FORMAT_1)
    engine = LocalModel(model=format_1_profile.model).engine
    signature = engine.loaded_model.weight_signature
    migrated_profile = format_1_profile.migrate_format(signature)
    assert migrated_profile.fingerprint == engine.profile.fingerprint
    assert get_content(migrated_profile) == get_content(engine.profile)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        PROFILE_JSON[:-9].encode(),
        PROFILE_JSON.encode("utf-16"),
        PROFILE_JSON.replace('"format":2', '"format":3').encode(),
        PROFILE_JSON.replace('"layer":1', '"layer":-1').encode(),
        PROFILE_JSON.replace('"strength":null', '"strength":Infinity').encode(),
        b"cos\ngetcwd\n(tR.",
    ],
    ids=["empty", "truncated", "utf-16", "newer", "negative", "infinite", "pickle"],
)
def test_corrupt_profile_error_names_path(tmp_path, content):
    (path := tmp_path / "corrupt.json").write_bytes(content)
    with pytest.raises(ProfileError, match=r"corrupt\.json"):
        HeadProfile.load(path)


def test_io_error_names_path(tmp_path):
    (tmp_path / "file").touch()
    for operation in (HeadProfile.load, PROFILE.save):
        with pytest.raises(ProfileError, match=r"Cannot .*profile\.json"):
            operation(tmp_path / "file" / "profile.json")


def test_crash_during_save_keeps_stored_profile(tmp_path):
    path = PROFILE.save(tmp_path / "profile.json")
    script = (
        "import os, sys; from ata_integrations import HeadProfile\n"
        "os.fsync = lambda file: (os.ftruncate(file, 9), os._exit(9))\n"
        "HeadProfile(model='other', fingerprint='abc', heads=[]).save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path], timeout=60).returncode == 9
    assert HeadProfile.load(path) == PROFILE
