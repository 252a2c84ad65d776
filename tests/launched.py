"""Scores some tasks in one process, and again under `accelerate launch` with two.

PyTorch's rendezvous listens on every interface, so this expects a network namespace with loopback alone.
Usage: python -m tests.launched FOLDER MODEL
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

TASKS = ["choose", "sample", "read", "steer_flores_de", "steer_mlqa_de"]


def score(folder, model, judge_url, name):
    import torch.utils.collect_env
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from steer_eval import SteeredHF, Steering, evaluate
    from tests.question_data import manager

    torch.utils.collect_env.get_pretty_env_info = str
    file = f"{folder}/steering.safetensors"
    lm = SteeredHF(model, device="cpu", dtype="float32", steering=file)
    asked, compute = [], lm.compute

    def counting(steerings, requests, *rest, **settings):
        asked.extend(requests)
        compute(steerings, requests, *rest, **settings)

    lm.compute = counting
    ours = manager(judge="judge", judge_url=judge_url).load(TASKS[3:])["tasks"]
    users = TaskManager(include_path=f"{folder}/tasks", include_defaults=False)
    arguments = {"limit": 5, "bootstrap_iters": 0, "task_manager": users, "gen_kwargs": {"max_gen_toks": 24}}
    results = [
        simple_evaluate(model=lm, tasks=[*TASKS[:3], *ours.values()], **arguments),
        simple_evaluate(model=lm, tasks=["choose"], **arguments),
        *evaluate(lm, [Steering.load(file)], TASKS[:3], **arguments),
    ]
    kept = {"results": results if lm.rank == 0 else None, "requests": len(asked)}
    Path(folder, f"{name}{lm.rank}.json").write_text(json.dumps(kept, default=str))


def judge(request):
    if not request.text.startswith("{"):
        return "OK"
    return "CORRECT" if int(json.loads(request.text)["reference_answers"][0][:3]) % 2 else "INCORRECT"


def main(folder, model):
    from tests.servers import scripted

    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH14x", b"lo", up_and_running))
    # Without MPI, only --multi_gpu makes accelerate start several processes.
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1"]
    with scripted() as server:
        server.script = judge
        for name, launcher in ("one", []), ("two", launch):
            settings = {"ACCELERATE_USE_CPU": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
            subprocess.run(
                [sys.executable, *launcher, "-m", "tests.launched", folder, model, server.url, name],
                env=os.environ | settings | {"STEER_EVAL_CACHE": f"{folder}/cache-{name}"},
                check=True,
            )
    command = ["-m", "lm_eval", "--model", "steered_hf", "--tasks", "choose,sample,steer_flores_de"]
    command += ["--model_args", f"pretrained={model},dtype=float32,steering={folder}/steering.safetensors"]
    command += ["--include_path", f"{folder}/tasks", "--limit", "5", "--gen_kwargs", "max_gen_toks=24"]
    command += ["--device", "cpu", "--output_path", f"{folder}/command"]
    subprocess.run([sys.executable, *launch, *command], env=os.environ | settings, check=True)


if __name__ == "__main__":
    (main if len(sys.argv) == 3 else score)(*sys.argv[1:])
