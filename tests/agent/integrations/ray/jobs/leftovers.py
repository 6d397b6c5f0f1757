"""What earlier jobs have left in the cluster."""

import json

from ray._private import state
from ray.experimental import internal_kv
from start import start_ray

start_ray()
actors = state.actors().values()
keys = internal_kv._internal_kv_list("", namespace="autonvtx")
found = {
    "actors": sorted({actor["ActorClassName"] for actor in actors}),
    "alive": [actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"],
    "keys": [key.decode() for key in keys],
}
print(json.dumps(found))
