import itertools
import threading
import time

import pytest

from jaxbatch.columns.blocks import ReadLock


def can_enter_beside(turns):
    def enter():
        with turns.held_for(100):
            pass

    other = threading.Thread(target=enter)
    with turns.held_for(100):
        other.start()
        other.join(0.5)
        entered = not other.is_alive()
    other.join()
    return entered


@pytest.mark.parametrize(("seconds", "together"), [(0.001, False), (1, True)])
def test_only_quick_reads_take_turns(monkeypatch, seconds, together):
    monkeypatch.setattr(time, "monotonic", itertools.count(0, seconds).__next__)
    turns = ReadLock()
    for _ in range(10):
        with turns.held_for(100):
            pass
    assert can_enter_beside(turns) == together
