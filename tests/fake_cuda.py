"""A GPU made of torch's fake tensors, which have a device and a shape but no values.

Tensors on the host stay real. So code that mixes the two fails as it would on a GPU, and so does code that reads a
value back from the device, which would make the host wait.
"""

import heapq
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)


def _packed_lstm(rows, alive, start, weights, *_):
    """cuDNN's kernel has no fake form. This takes its inputs on the same devices, and gives results of its shapes."""
    assert not alive.is_cuda
    width = start[0].shape[2]
    states = (rows @ weights[0].T + weights[2] + weights[3])[:, :width]
    return states, *(each + (each @ weights[1].T)[..., :width] for each in start)


@contextmanager
def fake_cuda():
    fakes, real_to = FakeTensorMode(allow_non_fake_inputs=True), torch.Tensor.to

    def to(tensor, *arguments, **keywords):
        if tensor.is_cuda or CUDA not in [
            each for each in (*arguments, *keywords.values()) if type(each) is torch.device
        ]:
            return real_to(tensor, *arguments, **keywords)
        with fakes:
            return real_to(fakes.from_tensor(tensor.detach().clone()), *arguments, **keywords)

    class Factories(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if (keywords or {}).get("device") == CUDA:
                return function(*arguments, **keywords | {"device": "cpu"}).to(CUDA)
            with fakes if arguments and getattr(arguments[0], "is_cuda", False) else nullcontext():
                return (_packed_lstm if function is torch.lstm else function)(*arguments, **keywords or {})

    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with (
            mock.patch.object(torch.Tensor, "to", to),  # in every thread, unlike a mode
            mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
            mock.patch.object(torch.cuda, "_lazy_init"),
            mock.patch.object(torch.cuda, "set_device"),
            mock.patch.object(torch.cuda, "synchronize"),
            mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
            mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
            Factories(),
        ):
            yield
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)


def gradients(loss):
    """Each parameter's gradient, by its id. torch's engine asks the driver for streams, so this walks the graph."""
    found, given, waiting = {}, {}, []

    def hand(node, number, gradient):
        if node is None or gradient is None:
            return
        if hasattr(node, "variable"):
            found[id(node.variable)] = found.get(id(node.variable), 0) + gradient.sum_to_size(node.variable.shape)
            return
        if node not in given:
            given[node] = [None] * len(node._input_metadata)
            heapq.heappush(waiting, (-node._sequence_nr(), id(node), node))
        gradient = gradient.sum_to_size(node._input_metadata[number].shape).to(node._input_metadata[number].dtype)
        given[node][number] = gradient if given[node][number] is None else given[node][number] + gradient

    with torch.no_grad(), loss.fake_mode if loss.is_cuda else nullcontext():
        hand(loss.grad_fn, 0, torch.ones_like(loss))
        while waiting:
            node = heapq.heappop(waiting)[2]
            results = node(*given[node])
            results = results if isinstance(results, tuple) else (results,)
            for (earlier, number), gradient in zip(node.next_functions, results, strict=True):
                hand(earlier, number, gradient)
    return found
