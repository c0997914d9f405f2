"""The rivals that `check_conflicts` picks by itself, and how it reports what they find."""

import pytest
from urllib3.exceptions import HTTPError

from kconflict.testing import FakeApiServer
from tests.support.objects import CONFIG_MAP
from tests.testing.check import races
from tests.testing.check.programs import failure, named


@pytest.fixture
def k(server):
    server.load(*races.OBJECTS)
    return races.Clients(server)


@pytest.fixture
def fake_k(fake):
    fake.load(*races.OBJECTS)
    return races.Clients(fake)


@pytest.mark.parametrize(("faulty", "rival", "says"), named(races.FAULTY))
def test_a_faulty_program_gets_one_finding_that_shows_no_value(server, k, faulty, rival, says):
    message = failure(server, lambda: faulty(k), rival=rival)
    assert [text for text in says if text not in message] == [], message
    assert (message.count("Cure: "), races.PASSWORD in message) == (1, False), message


@pytest.mark.parametrize(("sound", "rival"), named(races.SOUND))
def test_a_sound_program_passes(server, k, sound, rival):
    if sound in races.NEEDS_REAL and isinstance(server, FakeApiServer):
        pytest.skip("The fake does not model this.")
    assert server.check_conflicts(lambda: sound(k), rival=rival)


def order_the_repeat(server, program, k):
    eval("server." + failure(server, lambda: program(k)).rpartition("scenario: ")[2])


def test_the_repeat_of_a_lost_count_loses_it(fake, fake_k):
    order_the_repeat(fake, races.counts_without_a_version, fake_k)
    fake_k.patch({"data": {"mode": "fast"}})
    assert fake_k.read().data["visits"] == "10"


def test_the_repeat_of_a_patch_by_index_hits_another_element(server, k):
    order_the_repeat(server, races.patches_a_container_by_index, k)
    races.patches_a_container_by_index(k)
    first = k.deployment().spec.template.spec.containers[0]
    assert (first.name, first.image) == ("kconflict-rival", "b")


def test_the_repeat_of_a_lost_answer_skips_earlier_creates(fake, fake_k):
    def program(k):
        k.create({"metadata": {"generateName": "first-"}})
        races.generates_a_name(k)

    order_the_repeat(fake, program, fake_k)
    fake_k.create({"metadata": {"generateName": "first-"}})
    with pytest.raises(HTTPError):
        fake_k.create({"metadata": {"generateName": "job-"}})


def test_a_label_that_is_erased_with_no_race_is_one_note(fake, fake_k, capsys):
    def scenario():
        for name in ("one", "two"):
            fake.load(manifest := CONFIG_MAP.manifest(name))
            fake_k.core.replace_namespaced_config_map(name, "default", manifest)

    assert len(fake.check_conflicts(scenario)) == 2
    [note] = [line for line in capsys.readouterr().err.splitlines() if "race or not" in line]
    assert ('"default/one"' in note, '"default/two"' in note) == (True, True)


def test_a_rival_of_the_users_own_does_not_switch_the_label_off(fake, fake_k):
    def scenario():
        settings = fake_k.read()
        settings.metadata.resource_version = None
        fake_k.replace(settings)

    assert "kconflict-rival was written" in failure(fake, scenario, rival=lambda item: None)


def test_a_scenario_that_cannot_digest_the_label_still_meets_a_conflict(fake, fake_k):
    def scenario():
        races.visit(settings := fake_k.read())
        assert settings.metadata.labels is None
        with races.ignoring(409):
            fake_k.replace(settings)

    assert "a rival moved the version" in failure(fake, scenario)


def test_one_cause_is_one_finding_with_all_of_its_writes(fake, fake_k):
    def scenario():
        for _ in range(3):
            races.counts_without_a_version(fake_k)

    message = failure(fake, scenario)
    assert ("3 of the 3 writes" in message, message.count("Cure: ")) == (True, 1)
    assert message.count("PATCH /api/v1/namespaces/default/configmaps/settings") == 3


def test_skipped_resources_are_not_disturbed(fake, fake_k):
    def scenario():
        races.generates_a_name(fake_k)
        races.patches_all_conditions(fake_k)
        races.sets_a_fixed_list(fake_k)

    checked = fake.check_conflicts(scenario, skip_resources=["configmaps", "widgets/status"])
    assert [write.path.rpartition("/")[2] for write in checked] == ["web"]
    everything = ["configmaps", "widgets.example.com"]
    assert "No write was checked" in failure(fake, scenario, skip_resources=everything)
    with pytest.raises(ValueError, match="skip_resources must be a plural"):
        fake.check_conflicts(scenario, skip_resources=["Pod"])
