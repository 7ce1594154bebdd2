"""This package's receiver, registered as a weight-transfer backend of vLLM. Only vLLM imports this module."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from checkpoint_engine.api import Handles
from checkpoint_engine.engines.failures import log_failure
from checkpoint_engine.engines.vllm.releases.lifecycle import calling_worker
from checkpoint_engine.engines.vllm.worker import address_for, take_update, watch
from checkpoint_engine.errors import UsageError


@dataclass
class InitInfo(WeightTransferInitInfo):
    pass


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    zmq_handles: Handles


class Backend(WeightTransferEngine):
    """A whole update happens within `/update_weights`, so that the ranks hear of a failure at any step of it."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._worker = calling_worker()
        watch(self._worker)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        try:
            self.receive_weights(self.parse_update_info(update_info))
        except Exception as error:
            log_failure(error)  # Raising could kill the engine, and this route takes no value back.

    def receive_weights(self, update_info: UpdateInfo) -> None:
        draft = None if self.model is self._default_model else self.model
        take_update(
            self._worker, address_for(self._worker, update_info.zmq_handles), draft, draft_only=draft is not None
        )

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        pass

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        pass

    @staticmethod
    def trainer_send_weights(*args: object, **kwargs: object) -> None:
        """Some releases of vLLM require this method to exist."""
        raise UsageError("send weights to this backend with ParameterServer.publish")
