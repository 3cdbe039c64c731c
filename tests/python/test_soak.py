"""The scripts of `make soak` work, at a tiny size."""

import soak_memory
import soak_programs


def test_a_few_programs_agree():
    assert soak_programs.main(["8"]) == 0


def test_a_failure_is_reported_with_the_way_to_repeat_it(monkeypatch, capsys):
    monkeypatch.setattr(soak_programs, "check", lambda number: 1 / (number - 6))
    assert soak_programs.main(["3", "--first", "5"]) == 1
    assert "1 --first 6\n" in capsys.readouterr().out


def test_a_few_steps_have_losses():
    assert [0 < loss < 10 for loss in soak_memory.losses(4)] == [True] * 4
