"""Prints what must not depend on autonvtx. Its steps 3 and 4 are inside a window."""

import copy
import hashlib
import io
import pickle
import pickletools
import sys

import blocks
import cloudpickle
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

graphs = []


def counting_backend(graph, inputs):
    graphs.append(graph)
    return graph.forward


def show(what, *values):
    values = [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]
    print("same:", what, *values, flush=True)


def graph_shape(node):
    return node and (node.name(), [graph_shape(child) for child, _ in node.next_functions])


def copies(model, x):
    twin = copy.deepcopy(model)
    twin.linear.bias.data += 1
    show("deepcopy", twin(x), model(x))
    show("pickle", pickle.loads(pickle.dumps(model.forward))(x))
    show("cloudpickle", cloudpickle.loads(cloudpickle.dumps(graph_shape))(None))
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    show("checkpoint", b"autonvtx" in saved.getvalue(), torch.load(saved, weights_only=False)(x))
    names = [value for _, value, _ in pickletools.genops(pickle.dumps(blocks.SAMPLES))]
    show("names", names)


def tracers(model, x):
    show("script", torch.jit.script(blocks.activation)(x), torch.jit.script(blocks.scale)(x))
    show("script module", torch.jit.script(blocks.Block()).code.split())
    show("trace", torch.jit.trace(model, x)(x))
    show("fx", torch.fx.symbolic_trace(model).code.split())
    for strict in (False, True):
        show("export", repr(str(torch.export.export(model, (x,), strict=strict).graph)))


def autograd(x):
    model = nn.Sequential(blocks.Block(), nn.ReLU(inplace=True), blocks.Heir())
    for reentrant in (True, False):
        loss = checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant).sum()
        show("graph", hashlib.md5(repr(graph_shape(loss.grad_fn)).encode()).hexdigest())
        loss.backward()
    weight = model[0].linear.weight
    (gradient,) = torch.autograd.grad(model(x).sum(), weight, create_graph=True)
    gradient.square().sum().backward()
    show("gradients", weight.grad, torch.func.jacrev(model)(x[0]))


def main():
    torch.manual_seed(0)
    x, model = torch.randn(2, 4), blocks.Heir()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    options, bias = {"backend": counting_backend}, model.linear.bias
    compiled = [
        torch.compile(blocks.Heir(), fullgraph=True, **options),
        torch.compile(blocks.Broken(), **options),
        torch.compile(nn.Linear(4, 4), **options),
        torch.compile(lambda x: blocks.made_inside(x + bias), fullgraph=True, **options),
        torch.compile(lambda x: torch.tanh(x) * 2, fullgraph=True, **options),
    ]
    compiled += [
        torch.compile(getattr(blocks, f"shift_{index}"), fullgraph=True, **options)
        for index in range(12)
    ]
    for step in range(1, 6):
        loss = model(x).sum() + sum(each(x).sum() for each in compiled)
        loss.backward()
        show("step", step, loss, "graphs", len(graphs))
        if step == 4:
            copies(model, x)
            tracers(model, x)
            autograd(x)
            for method in sys.argv[1:]:
                loader = torch.utils.data.DataLoader(
                    blocks.SAMPLES, num_workers=1, multiprocessing_context=method
                )
                show(method, *loader)
        optimizer.step()
        scheduler.step()


if __name__ == "__main__":
    main()
