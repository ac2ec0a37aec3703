"""The picker of the training thread, on the stacks of sampled threads."""

from typing import NamedTuple

from hangwatch_proto.frames.locations import Location, locate
from hangwatch_proto.frames.waits import Wait, wait_in_frames
from hangwatch_proto.training_thread import SeenStack, pick_training_thread, signs_in

SITE, PYTHON = "/env/lib/python3.11/site-packages", "/env/lib/python3.11"
STARTED = f"{PYTHON}/threading.py:_bootstrap"
MODEL = f"{SITE}/torch/nn/modules/module.py:_call_impl"
BACKWARD = f"{SITE}/torch/autograd/graph.py:_engine_run_backward"
ALL_REDUCE = f"{SITE}/torch/distributed/distributed_c10d.py:all_reduce"
JOIN = f"{PYTHON}/threading.py:join"


class Frame(NamedTuple):
    function: str
    location: Location


def stack(*places):
    frames = [Frame(name, locate(file)) for file, name in (place.split(":") for place in places)]
    shown = wait_in_frames(frames)
    return SeenStack(frames, shown.wait if shown else Wait.NONE)


def picked(**threads):
    return pick_training_thread(
        list(threads), threads.get, lambda name, stacks: signs_in(stacks, is_main=name == "main")
    )


def test_a_thread_in_a_model_is_picked_before_a_main_thread_that_joins_it():
    trainer = [stack("/me/model.py:forward", MODEL, "/me/train.py:train", STARTED)]
    assert picked(main=[stack(JOIN, "/me/train.py:<module>")], trainer=trainer) == "trainer"


def test_the_main_thread_is_picked_before_one_that_saves_in_the_background():
    saver = [stack(ALL_REDUCE, "/me/train.py:save", STARTED)]
    assert picked(saver=saver, main=[stack(MODEL, "/me/train.py:<module>")]) == "main"


def test_autograds_thread_acts_for_the_one_that_called_backward():
    hooks = [stack(ALL_REDUCE, f"/me/train.py:hook_{n}") for n in range(3)]
    trainer = [stack(BACKWARD, "/me/train.py:train", STARTED)]
    main = [stack(JOIN, "/me/train.py:<module>")]
    assert picked(main=main, autograd=hooks, trainer=trainer) == "trainer"


def test_a_folder_of_the_users_that_is_named_torch_is_not_torch():
    monitor = [stack(f"{PYTHON}/threading.py:wait", f"{SITE}/tqdm/_monitor.py:run", STARTED)]
    assert picked(monitor=monitor, main=[stack("/me/examples/torch/train.py:<module>")]) == "main"
