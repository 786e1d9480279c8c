import torch.distributed as dist

from on_ddp import dropped_cases, mode_cases
from support.launch import serve

dist.init_process_group("gloo")
serve({**dropped_cases.CASES, **mode_cases.CASES}, dist.get_rank())
dist.destroy_process_group()
