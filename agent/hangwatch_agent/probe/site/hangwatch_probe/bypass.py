"""Tells whether a rank trains a model without going through the DDP wrapper that it has made."""

from __future__ import annotations

import sys

from .support import fields, instances, subclasses

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .frames import Place

_WRAPPERS = ("/torch/nn/parallel/", "/torch/distributed/fsdp/", "/deepspeed/runtime/")
_MODULE_FILE, _AUTOGRAD_FOLDER = "/torch/nn/modules/module.py", "/torch/autograd/"
_WRAPPER = ("torch.nn.parallel.distributed", "DistributedDataParallel")
_AVERAGER = ("torch.distributed.algorithms.model_averaging.averagers", "ModelAverager")
_LEAST_BACKWARD_SAMPLES = 2
_MAX_STACKS = 32


class ModelUse:
    """Notes what samples show of forward and backward passes, until one is inside a wrapper."""

    def __init__(self) -> None:
        self._has_seen_wrapper = False
        self._backward_samples = 0
        self._forward_stacks: list[list[Place]] = []

    @property
    def trains_unwrapped(self) -> bool:
        has_trained = self._forward_stacks and self._backward_samples >= _LEAST_BACKWARD_SAMPLES
        return bool(has_trained) and not self._has_seen_wrapper

    def note(self, places: list[Place]) -> None:
        if self._has_seen_wrapper or not places:
            return
        if _AUTOGRAD_FOLDER in places[0][0]:
            self._backward_samples += 1
        if any(place[2] == "_call_impl" and place[0].endswith(_MODULE_FILE) for place in places):
            self._has_seen_wrapper = any(each in place[0] for place in places for each in _WRAPPERS)
            if places not in self._forward_stacks:
                self._forward_stacks = [*self._forward_stacks[1 - _MAX_STACKS :], places]

    def bypassing_stack(self) -> list[Place] | None:
        """Return the frames that run a model whose wrapper has never been called, or None.

        A job that has made an averager of weights trains apart on purpose, as in local SGD. This
        searches the heap for those and for the wrappers, so it is only for a record.
        """
        if not self.trains_unwrapped or _objects_of(*_AVERAGER):
            return None
        wrappers = list(map(fields, _objects_of(*_WRAPPER)))
        if any(wrapper.get("_lazy_init_ran") is not False for wrapper in wrappers):
            return None  # DDP sets it in its first forward pass, under `no_sync` too.
        methods = {
            (value.__code__.co_filename, value.__code__.co_name)
            for wrapper in wrappers
            for kind in type(wrapper["_modules"]["module"]).__mro__
            for value in list(vars(kind).values())
            if type(value) is type(fields)
        }
        callers = (_callers(places, methods) for places in self._forward_stacks[::-1])
        return next(filter(None, callers), None)


def _objects_of(module: str, class_name: str) -> list[object]:
    """Return the instances of a class and its subclasses, or none if it was never imported."""
    base = fields(sys.modules.get(module)).get(class_name)
    return instances([base, *subclasses(base)]) if base else []


def _callers(places: list[Place], methods: set[tuple[str, str]]) -> list[Place]:
    """Return the frames around a stack's outermost module, if that runs one of these methods."""
    outer: list[Place] = []
    is_in_module = False
    for place in places[::-1]:
        if place[0].endswith(_MODULE_FILE):
            is_in_module = True
        elif (place[0], place[2]) in methods:
            return outer[::-1]
        elif is_in_module:
            break
        else:
            outer.append(place)
    return []
