"""What `TORCH_LOGS=output_code` prints, and the stages that tlparse shows from a `TORCH_TRACE` file."""

from pathlib import PurePath

from ..codegen.launcher import Launcher
from ..compat.torch_logs import artifact_writer, is_traced, output_code_log, prints_output_code
from .listings import Product, kernel_code, listing


def torch_logs_are_on() -> bool:
    """Whether torch's logs ask for what only compiling a graph can give them."""
    return prints_output_code() or is_traced()


class TorchLogs:
    """Hands the stages of one of Dynamo's graphs to torch's logs."""

    def __init__(self, graph: int) -> None:
        self._graph, self._write_artifact = graph, artifact_writer()

    def write(self, kind: str, product: Product) -> None:
        """Logs the result of a stage of the AOT graph of this kind."""
        if is_traced():
            file, text = listing(product)
            self._write_artifact(f"mutsafe-{kind}-{PurePath(file).stem}", text)
            if isinstance(product, Launcher) and product.kernel_sources:
                self._write_artifact(f"mutsafe-{kind}-10-kernels", kernel_code(product))
        if isinstance(product, Launcher) and prints_output_code():
            code = f"{kernel_code(product)}\n{product.source}"
            output_code_log.debug("Output code of graph %d, %s:\n%s", self._graph, kind, code)
