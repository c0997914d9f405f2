import pytest


@pytest.fixture
def real(program, request):
    program("kube-apiserver")
    return request.getfixturevalue("api_server")


@pytest.fixture(params=["fake_api_server", "real"])
def server(request):
    return request.getfixturevalue(request.param)
