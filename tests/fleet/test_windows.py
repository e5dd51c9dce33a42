from paddock.fleet import windows


def test_a_window_moves_and_quiet_callers_are_forgotten(monkeypatch):
    counted = windows.Windows()

    def take(who, at):
        monkeypatch.setattr(windows, "monotonic", lambda: at)
        return counted.take(who, 2)

    assert [take("ada", at) for at in (0, 20, 30, 59.5, 60, 61)] == [0, 0, 30, 1, 0, 19]
    assert not any(take(f"voter {at}", at) for at in range(100, 1000))
    assert len(counted) == 60
