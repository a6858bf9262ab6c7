import pytest

from ranktrack._delivery.retrying import refusal
from ranktrack.backends._versions import version_blamed


def test_a_changed_signature_is_not_taken_for_a_refusal():
    class Outdated:
        def write(self, records):
            with version_blamed("sdk==1.2"):
                len(records, nowait=True)

    with pytest.raises(RuntimeError, match=r"TypeError.*pip install 'sdk==1\.2'"):
        refusal(Outdated(), [])
