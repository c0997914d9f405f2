"""Every private name of kconflict that a test or a benchmark uses. Only this file imports them.

So when a module moves, this is the one file of the tests that changes.
"""

import secrets

from kconflict import _stack as stack
from kconflict import _streaks as streaks
from kconflict import _telemetry as telemetry
from kconflict import _wrappers as wrappers
from kconflict._address import Address, address_in, server_of
from kconflict._clients import official
from kconflict._clients.base import Reply
from kconflict._clients.from_object import names_in
from kconflict._clients.official import OpenApiAdapter
from kconflict._clients.registry import answer_of
from kconflict._follow_up import callers, edits, lists, refusals
from kconflict._follow_up import table as table_module
from kconflict._follow_up.table import TABLE as table
from kconflict._json import diff as json_diff
from kconflict._json.diff import diff
from kconflict._json.encode import to_json
from kconflict._json.rebase import rebase
from kconflict._leader.lease import Lease
from kconflict._logs import decide, harmless
from kconflict._recognise import chains
from kconflict._recognise.chains import explain
from kconflict._recognise.quotes import MAX_TEXT
from kconflict._streaks import MAX_STREAKS, add_to_streak
from kconflict._transport import discovery, requester
from kconflict._transport.answers import Meaning, meaning
from kconflict._writes import combine, fights, queue, scope
from kconflict._writes.call import Call
from kconflict._writes.operations import apply
from kconflict.testing._check import check as conflict_check
from kconflict.testing._check import limit as run_limit
from kconflict.testing._check import waiting
from kconflict.testing._client_config import write_kubeconfig
from kconflict.testing._kinds import BY_API_VERSION
from kconflict.testing._patches import ITSELF, merge_key
from kconflict.testing._real import control_plane, programs
from kconflict.testing._real.control_plane import reserve_port


class ControlPlane(control_plane.ControlPlane):
    """It also has kubeconfigs: an admin's, and that of `nobody`, who has no rights."""

    def _write_credentials(self):
        super()._write_credentials()
        self.url, self.token_nobody = f"https://127.0.0.1:{self.port}", secrets.token_hex(16)
        with open(self.folder / "tokens.csv", "a") as tokens:
            tokens.write(f"{self.token_nobody},nobody,2\n")
        self.kubeconfig = write_kubeconfig(self.folder / "admin", self.url, self.token, self.ca)
        self.kubeconfig_nobody = write_kubeconfig(
            self.folder / "nobody", self.url, self.token_nobody, self.ca
        )

    def restart_api_server(self):
        self._processes["kube-apiserver"].kill()
        self._processes["kube-apiserver"].wait()
        self._start_api_server()
