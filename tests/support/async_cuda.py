"""A stand-in for a GPU that works through a queue while the host goes on. torch itself is real."""

# A module for the job to import. A call that real CUDA would punish goes into faults.log.
ASYNC_GPU = """
import contextlib, os, queue, threading, time, torch

class State:
    initialised = capturing = broken = False
    events = 0
    clock = 0.0  # when all that the GPU has begun is done
    host_pid = os.getpid()

work, paused = queue.Queue(), threading.Lock()

def fault(what):
    with open("faults.log", "a") as file:
        print(what, file=file)

def call(name):
    if not State.initialised or os.getpid() != State.host_pid:
        fault(f"{name} initialised CUDA")
    if State.capturing:
        fault(f"{name} during a graph capture")
    if State.broken:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

def device_loop():
    # By its own clock, so that a kernel takes just as long on a busy machine.
    while True:
        launched, seconds, event = work.get()
        with paused:
            State.clock = max(State.clock, launched) + seconds
            time.sleep(max(0, State.clock - time.monotonic()))
            if event:
                event.passed = State.clock + 1234  # It is not the host's clock.
        work.task_done()

def initialise():
    State.initialised = True
    threading.Thread(target=device_loop, daemon=True).start()

def launch(milliseconds):
    if State.initialised and not State.capturing:
        work.put((time.monotonic(), milliseconds / 1000, None))

wait = work.join  # The job's own `.item()`.

class Event:
    def __init__(self, enable_timing=False):
        call("Event")
        State.events += 1
        self.timed, self.passed, self.is_queued = enable_timing, None, False
    def record(self, stream):
        call("record")
        if self.is_queued and self.passed is None:
            fault("an event was reused before the GPU had passed it")
        self.passed, self.is_queued = None, True
        work.put((time.monotonic(), 0, self))
    def query(self):
        call("query")
        return self.passed is not None
    def elapsed_time(self, later):
        call("elapsed_time")
        if not (self.timed and later.timed and self.passed and later.passed):
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (later.passed - self.passed)
    def synchronize(self):
        fault("Event.synchronize")
    def __del__(self, getpid=os.getpid, pid=os.getpid()):
        if getpid() != pid:
            fault("a forked child destroyed an event")

class Stream:
    device = 0
    def synchronize(self):
        fault("Stream.synchronize")

def current_stream(device=None):
    if not State.initialised:
        fault("current_stream initialised CUDA")
    return Stream()

torch._C._cuda_hasPrimaryContext = lambda device: State.initialised
vars(torch.cuda).update(
    is_initialized=lambda: State.initialised,
    device_count=lambda: 1,
    current_device=lambda: 0,
    is_current_stream_capturing=lambda: State.capturing,
    current_stream=current_stream,
    device=contextlib.nullcontext,
    stream=contextlib.nullcontext,
    synchronize=lambda device=None: fault("synchronize"),
    Event=Event,
)
"""
