from unittest import mock

from selfspec.backends.choosing import choose_backend
from selfspec.heads.learning.recipe import Recipe
from selfspec.training.sizes import fit_sizes
from tests import tiny


def test_the_processes_of_a_machine_share_its_memory():
    parts = choose_backend(tiny.make_model()).parts

    def sizes(free, processes):
        with mock.patch("selfspec.training.sizes.free_memory", return_value=free):
            return fit_sizes(parts, Recipe(), 1, 512, processes)

    assert sizes(32_000_000, 4) == sizes(8_000_000, 1)
    assert sizes(32_000_000, 4).buffer_tokens * 4 == sizes(32_000_000, 1).buffer_tokens
