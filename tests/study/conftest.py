import pytest

from tests import studies


@pytest.fixture(scope="session")
def study_data(tmp_path_factory):
    return studies.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def local_data(study_data, monkeypatch):
    monkeypatch.setenv("STEER_EVAL_DATA", str(study_data))


@pytest.fixture(scope="session")
def language_config(tmp_path_factory, tiny_folder):
    return studies.write_config(tmp_path_factory.mktemp("config"), tiny_folder("llama"))


@pytest.fixture(scope="session")
def finished(tmp_path_factory, study_data, language_config):
    """The tiny study's folder and record. Copy the folder before running in it."""
    folder = tmp_path_factory.mktemp("a study's folder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEER_EVAL_DATA", str(study_data))
        return folder, studies.run(language_config, folder, report=studies.report)
