"""SGLang's `Engine`, which does what each line of its input says. Its arguments are JSON."""

import json
import multiprocessing
import sys
import time
from pathlib import Path

import sglang_on_cpu  # noqa: F401  (first, and again in each spawned process)
import tiny_llama

GREEDY = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
PROMPTS = {"long": [tiny_llama.LONG], "both": [tiny_llama.SHORT, tiny_llama.LONG]}


def main(options):
    import torch
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

    if options.pop("fork", False):  # It saves three imports of SGLang.
        multiprocessing.set_start_method = lambda method, force: None
    engine = Engine(model_path=tiny_llama.write(), **tiny_llama.SGLANG_OPTIONS, **options)
    run, manager = engine.loop.run_until_complete, engine.tokenizer_manager
    results = {"outputs": [], "moments": []}
    print("ready", flush=True)
    for request in map(str.strip, sys.stdin):
        if request in PROMPTS:
            answers = engine.generate(input_ids=PROMPTS[request], sampling_params=GREEDY)
            results["outputs"] += [each["output_ids"] for each in answers]
        elif request == "idle":
            time.sleep(1)
            results["moments"].append(time.monotonic_ns())
        elif request == "weights":
            run(manager.pause_generation(PauseGenerationReqInput(mode="in_place")))
            engine.update_weights_from_tensor([("model.norm.weight", torch.ones(64))])
            run(manager.continue_generation(ContinueGenerationReqInput()))
        elif request == "profile":
            engine.start_profile(output_dir="traces", start_step=1000, activities=["CPU"])
        print(f"did {request}", flush=True)
    Path("results.json").write_text(json.dumps(results))
    engine.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
