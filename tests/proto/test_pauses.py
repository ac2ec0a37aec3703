"""The learner of usual pauses."""

from hangwatch_proto.pauses import UsualPause


def learned(*lengths_s, **options):
    usual = UsualPause(**options)
    for length_s in lengths_s:
        usual.note_pause(100, length_s)
    return usual


def test_a_length_is_usual_once_enough_pauses_have_reached_it():
    assert learned(4, 9).length_s(100) == 0
    assert learned(4, 9, 5, 1).length_s(100) == 4
    assert learned(4, 9, repeats=1).length_s(100) == 9


def test_pauses_are_forgotten_and_long_ones_later():
    assert [learned(4, 4, 4).length_s(now) for now in (399, 401)] == [4, 0]
    assert [learned(200, 200, 200).length_s(now) for now in (2099, 2101)] == [200, 0]


def test_only_the_first_steady_stretch_erases_the_pauses_before_it():
    usual = learned(4, 4, 4)
    usual.note_progress(102)
    assert usual.length_s(102) == 4
    usual.note_progress(104)
    assert usual.length_s(104) == 0
    for ended_at in (110, 120, 130):
        usual.note_pause(ended_at, 2)
    usual.note_progress(200)
    assert usual.length_s(200) == 2
