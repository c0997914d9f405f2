from tests.support.ref_fixtures import client, counter, dict_ref, ref_to, relayed, web

__all__ = ["client", "counter", "dict_ref", "ref_to", "relayed", "web"]
