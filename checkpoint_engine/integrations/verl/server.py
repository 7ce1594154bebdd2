"""verl's Ray actor around vLLM, with a way in for `publish`."""

from typing import Any

from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, VLLM_LORA_NAME
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm.lora.request import LoRARequest

from checkpoint_engine.engines.vllm.contract import IN_MEMORY


class Server(vLLMHttpServer):
    """verl's server, with methods for `publish`.

    verl's own methods drop the workers' results, and vLLM's control routes would be open to the whole network.
    """

    async def call_engine(self, method: str, arguments: dict[str, Any]) -> Any:
        """Call a method of the `AsyncLLM`."""
        return await getattr(self.engine, method)(**arguments)

    async def activate_adapter(self) -> None:
        """Load the published adapter. verl generates from the base, in silence, unless vLLM lists that adapter's id."""
        await self.engine.add_lora(LoRARequest(VLLM_LORA_NAME, VLLM_LORA_INT_ID, IN_MEMORY))
