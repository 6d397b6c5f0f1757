"""DeepSpeed on gloo, without the minute that it takes to build its shared-memory extension."""

from collections import defaultdict

import deepspeed
import deepspeed.ops

deepspeed.ops.__compatible_ops__ = defaultdict(bool)


def config(stage, **more):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, **buckets},
        **more,
    }
