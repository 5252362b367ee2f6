"""A training step of two small models, with torch's convolutions and with those of convws."""

import argparse
import copy
import itertools
import statistics

import convws

from .measuring import level_child_processes, markdown_table, median_seconds, new_process

BATCH, CLASSES = 32, 10


def unit(nn, inputs, outputs, kernel, **settings):
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **settings)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def vgg(nn):
    layers = []
    for inputs, outputs in itertools.pairwise((3, 64, 128, 256)):
        layers += [*unit(nn, inputs, outputs, 3), *unit(nn, outputs, outputs, 3), nn.MaxPool2d(2)]
    return layers, outputs, 32


def mobilenet(nn):
    layers = unit(nn, 3, 32, 3, stride=2)
    for inputs, outputs in itertools.pairwise((32, 64, 128, 128, 256, 256, 512, 512)):
        stride = 2 if 32 < inputs < outputs else 1
        layers += unit(nn, inputs, inputs, 3, stride=stride, groups=inputs)
        layers += unit(nn, inputs, outputs, 1)
    return layers, outputs, 96


def measure(build, channels_last, rounds):
    """Return the median seconds of a step: torch's, and ours. Both keep learning throughout."""
    import torch
    from torch import nn

    from convws.compat.torch import convert

    torch.manual_seed(0)
    layers, features, size = build(nn)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, CLASSES)
    )
    model = model.to(memory_format=layout)
    x = torch.randn(BATCH, 3, size, size).to(memory_format=layout)
    labels = torch.randint(CLASSES, (BATCH,))

    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        def step():
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            return loss.detach()

        return step

    steps = stepper(model), stepper(convert(copy.deepcopy(model)))
    for _ in range(2):
        torch.testing.assert_close(*(step() for step in steps), rtol=1e-3, atol=0)
    times = [[median_seconds(step, 0.3) for step in steps] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds, rows = parser.parse_args().rounds, []
    level_child_processes(convws.get_num_threads())
    with new_process() as process:
        for build, channels_last in itertools.product((vgg, mobilenet), (False, True)):
            theirs, ours = process.submit(measure, build, channels_last, rounds).result()
            layout = "channels-last" if channels_last else "channels-first"
            times = (f"{1e3 * seconds:.0f}" for seconds in (theirs, ours))
            rows.append([build.__name__, layout, *times, f"{theirs / ours:.2f}"])
    print(markdown_table(["model", "layout", "torch, ms", "convws, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
