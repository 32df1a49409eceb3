import sys
import threading

import pytest


@pytest.mark.parametrize("raised", [KeyboardInterrupt, TimeoutError])
def test_a_signal_as_a_call_starts_leaves_the_way_open_to_other_threads(connect, raised):
    """A signal that comes while gRPC holds its channel's lock is raised as that is let go."""

    def press(frame, event, _):
        is_letting_go = event == "call" and frame.f_code is threading.Condition.__exit__.__code__
        if is_letting_go and frame.f_back.f_globals["__name__"] == "grpc._channel":
            raise raised

    client, answers = connect(), []
    sys.setprofile(press)
    try:
        with pytest.raises(raised):
            client.versions("model")
    finally:
        sys.setprofile(None)
    other = threading.Thread(target=lambda: answers.append(client.versions("none")), daemon=True)
    other.start()
    other.join(20)
    assert answers == [[]]
