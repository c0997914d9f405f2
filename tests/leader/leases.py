"""What a test sees of a Lease, and does to it."""

from tests.support.helpers import eventually


def holder(lease):
    return lease.get()["spec"].get("holderIdentity") if lease.exists() else None


def renewals(lease, count):
    """Wait until the lease was renewed that many more times."""
    seen = set()

    def has_been_renewed():
        seen.add(lease.get()["spec"]["renewTime"])
        return len(seen) > count

    eventually(has_been_renewed)


def usurp(lease):
    lease.merge({"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 600}})


def vacate(lease):
    lease.merge({"spec": {"holderIdentity": ""}})
