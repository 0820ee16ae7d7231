"""Hugging Face's trainers, fed by loaders. `import batchwire` does not import this module.

`SFTTrainer` and `DPOTrainer` import TRL when they are first named.
"""

from typing import TYPE_CHECKING, Any

from batchwire_proto.errors import BatchwireError

try:
    from batchwire._trainers.trainer import Trainer
except ImportError as error:
    raise BatchwireError(
        "batchwire.huggingface needs transformers, with torch and accelerate. "
        "Install them with `pip install 'transformers[torch]'`."
    ) from error

if TYPE_CHECKING:
    from batchwire._trainers.post_training import DPOTrainer as DPOTrainer
    from batchwire._trainers.post_training import SFTTrainer as SFTTrainer

# With TRL's trainers here, `import *` would need TRL.
__all__ = ["Trainer"]


def __getattr__(name: str) -> Any:
    if name not in ("SFTTrainer", "DPOTrainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from batchwire._trainers import post_training
    except ImportError as error:
        raise BatchwireError(
            f"batchwire.huggingface.{name} needs TRL. Install it with `pip install trl`."
        ) from error
    return getattr(post_training, name)
