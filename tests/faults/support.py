"""What two ranks deliver, and a check of the errors that they raise."""

from tests.support.tensors import fingerprints, part

EXPECTED = [fingerprints({**part(0), **part(1)})] * 2


def all_are(raised, error_type, *phrases):
    assert [type(error) for error in raised] == [error_type] * len(raised), raised
    for error in raised:
        assert all(phrase in str(error) for phrase in phrases), error
