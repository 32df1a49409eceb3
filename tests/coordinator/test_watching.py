import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import eventually
from weightwire.coordinator.directory.watching import SharedLooks


def test_those_who_ask_during_a_look_share_the_next_and_not_that_one():
    looks, taken, asking, go_on = SharedLooks(), [], threading.Barrier(21), threading.Event()

    def look():
        taken.append(1)
        go_on.wait(20)
        return len(taken)

    def ask():
        asking.wait(20)
        return looks.ask("question", look)

    with ThreadPoolExecutor(21) as pool:
        first = pool.submit(looks.ask, "question", look)
        eventually(lambda: taken)
        later = [pool.submit(ask) for _ in range(20)]
        asking.wait(20)
        threading.Timer(0.2, go_on.set).start()
        answers = {future.result() for future in later}
    assert first.result() == 1 < min(answers)
    assert len(answers) < 10
