"""Makes this model's generate speculate. It needs the selfspec package."""

from selfspec.serving import generate as speculate


def generate(inputs=None, *, model, **arguments):
    return speculate(model, inputs=inputs, **arguments)
