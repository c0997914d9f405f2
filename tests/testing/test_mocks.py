"""`run_kopf` imports an operator anew, and keeps the mocks that are on the test's copy of it."""

import importlib
import logging
import sys
from types import SimpleNamespace
from unittest import mock

import kopf
import pytest

BILLING = """
import enum, functools, logging, os, queue

log = logging.getLogger(__name__)
URL = "live"
SETTINGS = {"urls": {"billing": "live"}}
SETTINGS["late"] = "live"
REGION = os.environ.get("SHOP_REGION", "live")
_lazy = None

class Declined(Exception): ...
class State(enum.Enum):
    PAID = 1

RETRIED = (Declined,)

def charge():
    return "live"

class Gateway:
    def charge(self):
        return "live"

    @staticmethod
    def refund():
        return "live"

gateway = Gateway()
gateways = [Gateway()]
AT_IMPORT = charge()

def lazy():
    global _lazy
    _lazy = _lazy or Gateway()
    return _lazy

@functools.cache
def cached():
    return queue.Queue()

def _enclosed(one=Gateway()):
    return lambda: one

enclosed = _enclosed()
of_a_library = _enclosed(queue.Queue())
"""
HANDLERS = """
import os, kopf, shop.billing
from shop import billing
from shop.billing import charge

calls = []

def own():
    return "live"

def declines():
    try:
        billing.gateway.charge()
    except billing.RETRIED:
        return "mock"

@kopf.on.startup(errors=kopf.ErrorsMode.PERMANENT)
def start(**_):
    calls.append(1)
    with open(os.environ["SHOP_RESULT"], "a") as file:
        print(eval(os.environ["SHOP_CALL"]), len(calls), file=file)
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """The package as a unit test has imported it."""
    (tmp_path / "shop").mkdir()
    for name, code in {"__init__": "", "billing": BILLING, "handlers": HANDLERS}.items():
        (tmp_path / "shop" / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SHOP_RESULT", str(tmp_path / "result"))
    registry = kopf.get_default_registry()
    kopf.set_default_registry(kopf.OperatorRegistry())
    importlib.import_module("shop.handlers")
    yield sys.modules["shop"]
    mock.patch.stopall()
    monkeypatch.undo()
    kopf.set_default_registry(registry)
    for name in ("shop", "shop.billing", "shop.handlers"):
        del sys.modules[name]


def fake(*_):
    return "mock"


def patch(target, **options):
    mock.patch(target, **options or {"return_value": "mock"}).start()


# The call that the handler makes, and how the test mocks it.
FORMS = {
    "billing.charge()": lambda shop, _: patch("shop.billing.charge"),
    "charge()": lambda shop, monkeypatch: monkeypatch.setattr(shop.billing, "charge", fake),
    "shop.billing.charge()": lambda shop, _: setattr(shop.billing, "charge", fake),
    "billing.AT_IMPORT": lambda shop, _: patch("shop.billing.charge"),
    "own()": lambda shop, _: patch("shop.handlers.own", autospec=True, return_value="mock"),
    "billing.URL": lambda shop, monkeypatch: monkeypatch.setattr("shop.billing.URL", "mock"),
    "billing.REGION": lambda shop, monkeypatch: monkeypatch.setenv("SHOP_REGION", "mock"),
    "getattr(billing, 'URL', 'mock')": lambda shop, m: m.delattr(shop.billing, "URL"),
    "billing.SETTINGS['late']": lambda shop, m: m.setitem(shop.billing.SETTINGS, "late", "mock"),
    "billing.SETTINGS['urls']['billing']": lambda shop, _: mock.patch.dict(
        shop.billing.SETTINGS["urls"], billing="mock"
    ).start(),
    "billing.Gateway().charge()": lambda shop, _: patch("shop.billing.Gateway.charge"),
    "billing.gateway.refund()": lambda shop, _: patch("shop.billing.Gateway.refund"),
    "billing.gateway.charge()": lambda shop, _: patch("shop.billing.gateway.charge"),
    "billing.gateways[0].charge()": lambda shop, m: m.setattr(
        shop.billing.gateways[0], "charge", fake
    ),
    "billing.lazy().charge()": lambda shop, m: m.setattr(shop.billing.lazy(), "charge", fake),
    "billing.cached().qsize()": lambda shop, m: m.setattr(shop.billing.cached(), "qsize", fake),
    "declines()": lambda shop, _: patch(
        "shop.billing.Gateway.charge", side_effect=shop.billing.Declined
    ),
    "charge() is billing.State.PAID and 'mock'": lambda shop, _: patch(
        "shop.billing.charge", return_value=shop.billing.State.PAID
    ),
    "billing.URL.lower()": lambda shop, _: patch("shop.billing", new=SimpleNamespace(URL="MOCK")),
    "(charge)()": lambda shop, m: m.setitem(
        sys.modules, "shop.billing", SimpleNamespace(charge=fake)
    ),
}


@pytest.mark.parametrize("call", FORMS)
def test_a_mock_holds_and_the_modules_are_still_new(real, shop, tmp_path, monkeypatch, call):
    monkeypatch.setenv("SHOP_CALL", call)
    FORMS[call](shop, monkeypatch)
    for args in (["-m", "shop.handlers"], [tmp_path / "shop" / "handlers.py"]):
        with real.run_kopf(*args):
            pass
    assert (tmp_path / "result").read_text() == "mock 1\nmock 1\n"


def test_a_mock_that_has_ended_and_what_a_unit_test_left_do_not(real, shop, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_CALL", "billing.charge(), billing._lazy")
    with (ended := mock.patch("shop.billing.charge")):
        shop.handlers.calls.append(shop.billing.lazy())
    with real.run_kopf("-m", "shop.handlers"):
        del ended
    assert (tmp_path / "result").read_text() == "('live', None) 1\n"


@pytest.mark.parametrize(("holder", "method"), [("enclosed", "charge"), ("of_a_library", "qsize")])
def test_a_mock_that_cannot_be_kept_is_refused_before_any_handler(
    real, shop, tmp_path, monkeypatch, holder, method
):
    monkeypatch.setenv("SHOP_CALL", f"billing.{holder}().{method}()")
    monkeypatch.setattr(getattr(shop.billing, holder)(), method, fake)
    with (
        pytest.raises(RuntimeError, match=rf"cannot keep the mock on \w+\.{method}"),
        real.run_kopf("-m", "shop.handlers"),
    ):
        pytest.fail("The block ran.")
    assert not (tmp_path / "result").exists()


def test_a_mock_on_an_object_that_both_copies_share_is_not_refused(
    real, shop, tmp_path, monkeypatch
):
    monkeypatch.setenv("SHOP_CALL", "__import__('logging').root.name")
    monkeypatch.setattr(logging.root, "name", "mock")
    with real.run_kopf("-m", "shop.handlers"):
        pass
    assert (tmp_path / "result").read_text() == "mock 1\n"
