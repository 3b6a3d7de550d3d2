"""Writes dumps in msprobe's form. As there, a call's backward record is that of its last autograd node."""

import json
from collections import Counter
from functools import reduce

import torch

NAMESPACES = {"Functional": torch.nn.functional, "Tensor": torch.Tensor, "Torch": torch}


class Recorder:
    def __init__(self, folder, level="mix", task="tensor"):
        self.folder, self.level, self.task = folder, level, task
        self.data, self.parents, self.counts, self.inside = {}, {}, Counter(), None
        (folder / "dump_tensor_data").mkdir(parents=True)

    def call(self, api, *args, function=None, **kwargs):
        prefix, name = api.split(".")
        function = function or getattr(NAMESPACES[prefix], name)
        if self.level == "L0":
            return function(*args, **kwargs)
        stem = f"{api}.{self._number(api)}"
        self.parents[f"{stem}.forward"] = self.inside
        self.add(f"{stem}.forward", input_args=args, input_kwargs=kwargs)
        result = function(*args, **kwargs)
        outputs = result if isinstance(result, tuple | list) else (result,)
        self.add(f"{stem}.forward", output=outputs)
        if node := outputs[0].grad_fn:
            node.register_hook(lambda passed, given: self.add(f"{stem}.backward", input=given, output=passed))
        return result

    def module(self, path, module, x, forward=None):
        """`forward` stands for the module's own, and records the calls inside it."""
        stem = f"Module.{path}.{type(module).__name__}"
        number, parameters, given = self._number(stem), dict(module.named_parameters()), []
        name, x = f"{stem}.forward.{number}", x.view_as(x)
        self.add(name, input_args=[x], input_kwargs={})
        outer, self.inside = self.inside, name
        y = (forward or module)(x)
        self.inside = self.parents[name] = outer
        self.add(name, output=[y], parameters=parameters)
        backward = f"{stem}.backward.{number}"
        if y.requires_grad:
            y.register_hook(lambda gradient: given.append(gradient) or self.add(backward, input=given, output=[]))
        if x.requires_grad:
            x.register_hook(lambda gradient: self.add(backward, output=[gradient]))
        for key, parameter in parameters.items():
            record = f"{stem}.parameters_grad.0"
            parameter.register_post_accumulate_grad_hook(lambda p, k=key, r=record: self.add(r, **{k: [p.grad]}))
        return y

    def add(self, name, **parts):
        entry = self.data.setdefault(name, {})
        for part, item in parts.items():
            entry[part] = self._described(item, f"{name}.{part.removesuffix('_args').removeprefix('input_')}")

    def write(self):
        document = {"task": self.task, "level": self.level, "framework": "pytorch", "data": self.data}
        (self.folder / "dump.json").write_text(json.dumps(document, indent=1))
        (self.folder / "construct.json").write_text(json.dumps(self.parents))
        return self.folder

    def file(self, key):
        return self.folder / "dump_tensor_data" / f"{key}.pt"

    def spoil(self, key, *changes):
        torch.save(reduce(lambda x, change: change(x), changes, torch.load(self.file(key))), self.file(key))

    def _number(self, stem):
        self.counts[stem] += 1
        return self.counts[stem] - 1

    def _described(self, item, key):
        if isinstance(item, tuple | list):
            return [self._described(each, f"{key}.{at}") for at, each in enumerate(item)]
        if isinstance(item, dict):
            return {name: self._described(each, f"{key}.{name}") for name, each in item.items()}
        if isinstance(item, torch.dtype):
            return {"type": "torch.dtype", "value": str(item)} if key.endswith("dtype") else {}
        if not isinstance(item, torch.Tensor):
            return None if item is None else {"type": type(item).__name__, "value": item}
        entry = {"type": "torch.Tensor", "dtype": str(item.dtype), "shape": item.shape}
        if item.numel():
            x = item.detach().double()
            entry |= {"Max": x.max().item(), "Min": x.min().item(), "Mean": x.mean().item(), "Norm": x.norm().item()}
            if self.task == "tensor":
                torch.save(item.detach().clone(memory_format=torch.contiguous_format), self.file(key))
                entry["data_name"] = self.file(key).name
        return entry | {"requires_grad": item.requires_grad}


def gated_layer(dump, path, x, norm, gate, up, down):
    """A language model's feed-forward layer."""

    def linear(name, module, x):
        return dump.module(
            f"{path}.{name}", module, x, lambda x: dump.call("Functional.linear", x, module.weight, None)
        )

    squares = dump.call("Tensor.pow", x.float(), 2)
    mean = dump.call("Tensor.__add__", dump.call("Tensor.mean", squares, -1, keepdim=True), 1e-5)
    normal = dump.call("Tensor.__mul__", x.float(), dump.call("Torch.rsqrt", mean)).to(x.dtype)
    h = dump.call("Tensor.__mul__", norm, normal)
    gated = dump.call("Tensor.__mul__", dump.call("Functional.silu", linear("gate", gate, h)), linear("up", up, h))
    return dump.call("Tensor.__add__", x, linear("down", down, gated))


def gated_weights(width, hidden, dtype=torch.bfloat16):
    sizes = (width, hidden), (width, hidden), (hidden, width)
    norm = (torch.rand(width) + 0.5).to(dtype).requires_grad_()
    return norm, *(torch.nn.Linear(*each, bias=False, dtype=dtype) for each in sizes)
