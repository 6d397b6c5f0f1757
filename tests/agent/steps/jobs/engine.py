"""A small inference engine with a worker process, and a trainer that may use it."""

import multiprocessing
import sys
import time


def poll():
    pass


def forward():
    time.sleep(0.01)


def load_weights():
    time.sleep(0.01)


def execute(request):
    poll()
    forward()
    if request == "hang":
        time.sleep(600)  # stuck


def run_batch(request, worker):
    poll()
    worker(request)


def wait_for_request():
    poll()


def train_step(engine):
    engine("weights")
    engine("batch")
    time.sleep(0.05)
    engine("batch")


def work(request):
    load_weights() if request == "weights" else execute(request)


def schedule(request, worker):
    worker(request) if request == "weights" else run_batch(request, worker)


class Child:
    def __init__(self, method, main):
        context = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=main, args=(method, theirs))
        self.process.start()

    def __call__(self, request):
        self.pipe.send(request)
        self.pipe.recv()

    def close(self):
        self.pipe.send(None)
        self.process.join()


def serve(pipe, handle):
    while True:
        while not pipe.poll(0.002):
            wait_for_request()
        if (request := pipe.recv()) is None:
            return
        pipe.send(handle(request))


def worker_main(method, pipe):
    serve(pipe, work)


def engine_main(method, pipe):
    worker = Child(method, worker_main)
    serve(pipe, lambda request: schedule(request, worker))
    worker.close()


def main(method, scenario):
    is_colocated = scenario == "colocated"
    engine = (lambda each: schedule(each, work)) if is_colocated else Child(method, engine_main)
    for _ in range({"alone": 6, "trainer": 0}.get(scenario, 2)):
        engine("batch")
        time.sleep(0.3 if scenario == "alone" else 0)
    if scenario == "server":
        print("serving", flush=True)
        for request in sys.stdin:
            engine(request.strip())
    elif scenario != "alone":
        for _ in range(4):
            train_step(engine)
    if not is_colocated:
        engine.close()


def evaluates_afterwards():
    for _ in range(3):
        train_step(lambda request: forward())
    engine = Child("spawn", engine_main)
    engine("batch")
    engine.close()


def trains_beside_idle_engine():
    engine = Child("spawn", engine_main)
    engine("batch")
    for _ in range(5):
        train_step(lambda request: forward())
    engine.close()


def uneven_replicas():
    busy, quiet = Child("fork", engine_main), Child("fork", engine_main)
    for replica in [quiet] + 20 * [busy]:
        replica("batch")
    print("serving", flush=True)
    sys.stdin.read()
    quiet.close()
    busy.close()


def train_child():
    for _ in range(3):
        update()


def update():
    forward()


def run_child(method, *args):
    child = multiprocessing.get_context(method).Process(target=args[0], args=args[1:])
    child.start()
    child.join()


def with_children(method):
    """A grandchild trains inside each step, and another after them all."""

    def start_grandchild(request):
        if request == "weights":
            run_child(method, run_child, method, train_child)

    for _ in range(3):
        train_step(start_grandchild)
    start_grandchild("weights")
