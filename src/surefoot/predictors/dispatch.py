"""The base class of surefoot's dispatch modes."""

from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """Sees each of torch's operators as it runs, without the seconds that torch would spend importing its compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
