"""Traces in torch.profiler's shape, with the methods of `builders.Export`. Times are in ms."""

import gzip
import itertools
import json

from tests.report.builders import EPOCH


class Trace:
    def __init__(self, path, rank=None, pid=7):
        self.path, self.pid, self.events, self._ids = path, pid, [], itertools.count(1)
        self.head = {"schemaVersion": 1}
        if rank is not None:
            self.head["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": 8}

    def event(self, category, name, start, end, thread=7, **args):
        times = {"ts": round(1000 * start, 3), "dur": round(1000 * (end - start), 3)}
        place = {"pid": self.pid, "tid": thread}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, **times})
        self.events[-1]["args"] = args

    def range(self, name, start, end, domain="", thread=7):
        is_operator = name.startswith(("aten::", "autograd::"))
        self.event("cpu_op" if is_operator else "user_annotation", name, start, end, thread)

    def name_thread(self, thread, name):
        details = {"name": f"thread {thread} ({name})"}
        self.events.append({"ph": "M", "name": "thread_name", "tid": thread, "args": details})

    def call(self, name, start, end, thread=7):
        correlation = next(self._ids)
        if start is not None:
            self.event("cuda_runtime", name, start, end, thread, correlation=correlation)
        return correlation

    def kernel(self, launch, start, end, name="gemm", thread=7, call=None):
        call = call or self.call("cudaLaunchKernel", launch, launch, thread)
        self.event("kernel", name, start, end, correlation=call, device=0)

    def copy_to_host(self, call, start, end, memory):
        name = f"Memcpy DtoH (Device -> {memory})"
        self.event("gpu_memcpy", name, start, end, correlation=call, device=0)

    def write(self):
        trace = {**self.head, "traceEvents": self.events, "baseTimeNanoseconds": EPOCH}
        text = json.dumps(trace).encode()
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_bytes(gzip.compress(text) if self.path.suffix == ".gz" else text)
        return self.path
