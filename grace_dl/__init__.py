"""Gradient compression for distributed training. Importing this package loads no framework.

Import the front end for your framework:

| front end | for |
|---|---|
| `grace_dl.dist` | PyTorch on `torch.distributed`: DDP and `fully_shard` |
| `grace_dl.integrations` | the trainers of Transformers, Lightning and Accelerate |
| `grace_dl.torch`, `grace_dl.tensorflow`, `grace_dl.mxnet` | that framework, on Horovod or BytePS |

Each front end but `integrations` has `grace_from_params` (also in its module `helper`), the base classes `Compressor`,
`Memory` and `Communicator`, and the built-in classes in `compressor.METHOD`, `memory.MEMORY` and `communicator.NAME`.
"""

from grace_dl.errors import GraceError
from grace_dl.registry import register_method

__version__ = "0.1.0"
__all__ = ["GraceError", "__version__", "register_method"]
