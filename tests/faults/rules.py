"""What the guarantees promise in each case."""

import tensorex as tx
from tests import harness


def bound(case):
    """Seconds within which a survivor must notice. Only an emulated machine gets more."""
    return (10 if case.freezes else 1) + (harness.SLOW - 1) / 2


def errors_for(case):
    """What a call that waits on the victim may fail with."""
    if case.fault == "restart" and not case.hits_client:
        return tx.UnavailableError, tx.PeerRestartedError
    return (tx.UnavailableError,)


def times_received(case, sent):
    """How often the interrupted value may be received. `sent` is what its send ended with."""
    is_gone = case.fault != "freeze"
    if is_gone and case.role in ("sender", "sending_daemon"):  # with all that it held
        return {1} if case.phase in ("claimed", "pushed") else {0}
    if is_gone and case.role == "sending_client":
        if case.phase not in ("claimed", "buffered"):
            return {0}
        return {0, 1} if case.kind == "lent" else {1}  # a `lend` ends with its caller
    if isinstance(sent, BaseException):
        waits_on_victim = case.kind == "lent" or case.hits_source
        assert waits_on_victim and type(sent) in errors_for(case), f"the send raised {sent!r}"
        return {0, 1} if "cannot be known" in str(sent) else {0}
    # The claim of memory that is handed over counts as its acknowledgement. A daemon has passed
    # its client's claim on by the time that it vouches for the value itself.
    is_handed_over = case.transport == "shm" and case.kind in ("keyed", "channel")
    return {0, 1} if is_gone and is_handed_over and case.phase in ("claimed", "relay_read") else {1}
