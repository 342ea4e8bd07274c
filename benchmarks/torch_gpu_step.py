"""Times ResNet-18 training in PyTorch on one GPU, for comparison with `step_time.py`.

As there, the images stay on the GPU, the precision is mixed bfloat16, and the host waits only after
an epoch. Unlike there, the batch is fixed and not augmented, which favors PyTorch.
"""

import statistics
import time
from collections.abc import Callable

import synthetic_data
import torch
import torch_networks
import tyro

BATCH_SIZE = 128
INPUT_SHAPE = (32, 32, 3)
CLASS_COUNT = 100
STEPS_PER_EPOCH = 391
COMPILE_MODES = {
    "eager": None,
    "torch.compile": "default",
    "torch.compile with CUDA graphs": "reduce-overhead",
}


def create_train_step(compile_mode: str | None) -> Callable[[], None]:
    """Returns a function that runs one SGD step. A `compile_mode` of None selects eager mode."""
    model = torch_networks.create_network("resnet18", CLASS_COUNT).cuda()
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4, fused=True
    )
    arrays = synthetic_data.generate_examples(BATCH_SIZE, INPUT_SHAPE, CLASS_COUNT, masks=False)
    images, labels = (torch.from_numpy(array).cuda() for array in arrays)
    images, labels = images.permute(0, 3, 1, 2), labels.long()

    def compute_loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(images / 255), labels)

    loss_function = torch.compile(compute_loss, mode=compile_mode) if compile_mode else compute_loss

    def run_train_step() -> None:
        optimizer.zero_grad()
        loss_function(images, labels).backward()
        optimizer.step()

    return run_train_step


def measure_step_milliseconds(run_train_step: Callable[[], None], step_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(step_count):
        run_train_step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start_time) / step_count


def main(epochs: int = 3) -> None:
    """Prints the median step time of each execution mode.

    Args:
        epochs: The number of timed epochs per mode, after 20 warm-up steps.
    """
    torch.backends.cudnn.benchmark = True
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    for mode_name, compile_mode in COMPILE_MODES.items():
        torch.compiler.reset()
        run_train_step = create_train_step(compile_mode)
        measure_step_milliseconds(run_train_step, 20)
        times = [measure_step_milliseconds(run_train_step, STEPS_PER_EPOCH) for _ in range(epochs)]
        print(
            f"{mode_name}: {statistics.median(times):.3f} ms per step "
            f"({min(times):.3f} to {max(times):.3f})",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
