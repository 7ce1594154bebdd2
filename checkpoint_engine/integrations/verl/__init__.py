"""verl's plug-in, which `import verl` loads through an entry point. It registers a backend and a trainer."""

from checkpoint_engine.base.importing import import_after
from checkpoint_engine.integrations.verl.backend import Backend

__all__ = ["Backend"]

# Every process of verl loads this plug-in, vLLM's workers too. Only the driver should import verl's trainers.
import_after("verl.trainer.ppo.v1", f"{__name__}.trainer")
